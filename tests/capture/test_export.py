"""torch.export and make_fx: programs that run in another job, and what they refuse."""
# ruff: noqa: E501 - pinned output cannot be wrapped

import contextlib
import io
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from expecttest import assert_expected_inline
from torch.fx.experimental.proxy_tensor import make_fx

import torch_ext
from tests.tracing.cases import batched_ring, reduced
from tests.tracing.jobs import ROOT, Calls, run_python, sample

from .test_compile import differentiated, gathers_objects, relies_on_a_barrier, uses_the_senders_rank
from .tools import TOOLS, calls_made, loaded, ops_in, run_job, saved

DATA = Path(__file__).parent / "data"
ROWS = ({0: torch.export.Dim("rows", min=2)},)


def program_for(ends):
    def program(x):
        y = batched_ring(reduced(x))
        if dist.get_rank() != 1:
            dist.broadcast(y, 2, ends)
            y = funcol.all_reduce(y, "max", ends) + reduced(y, group=ends)
        dist.barrier()
        return y

    return Calls(program)


EXPORTERS = {
    "plain": lambda model, x: torch.export.export(model, (x,), dynamic_shapes=ROWS),
    "strict": lambda model, x: torch.export.export(model, (x,), dynamic_shapes=ROWS, strict=True),
    "decomposed": lambda model, x: EXPORTERS["plain"](model, x).run_decompositions(),
    "make_fx": lambda model, x: EXPORTERS["plain"](make_fx(model, tracing_mode="symbolic")(x), x),
}


def test_programs_from_a_dry_run_find_their_groups_in_the_real_job():
    def export_all(_):
        files = []
        for rank in range(3):
            with torch_ext.dry_run(3, rank):
                model = program_for(dist.new_group([0, 2]))
                files.append({name: saved(export(model, sample(0, 0))) for name, export in EXPORTERS.items()})
        return files

    [files] = run_job(export_all, 1, backend=None)

    def body(rank):
        dist.new_group([0, 1])  # So that torch's names for the groups differ.
        model, x = program_for(dist.new_group([0, 2])), sample(rank, 1, (9, 4))
        for name, data in files[rank].items():
            assert torch.equal(loaded(data)(x), model(x)), name

    run_job(body, 3, "gloo")


def test_make_fx_on_real_tensors_inside_a_dry_run_of_a_live_job():
    def body(rank):
        with torch_ext.dry_run():
            program = make_fx(stored_program)(sample(rank, 0))
        assert calls_made() == 0
        assert torch.equal(program(sample(rank, 1)), stored_program(sample(rank, 1)))

    run_job(body)


def test_a_literal_is_reduced_when_the_program_runs_and_not_before():
    def count(x):
        total, first = torch.tensor(dist.get_rank() + 1), torch.tensor([dist.get_rank() + 5])
        dist.all_reduce(total)
        dist.broadcast(first, 0)
        return x * total.item() + first.item()

    def body(rank):
        programs = [
            TOOLS[tool](Calls(count), torch.zeros(1)) for tool in ("export", "strict_export", "aot_eager")
        ]
        assert [program(torch.ones(1)).item() for program in programs] == [8, 8, 8]
        return calls_made()

    assert run_job(body) == [6, 6]


def test_split_sizes_may_depend_on_the_data():
    def route(x):
        counts = (x[0, :2] > 0).long() + 1
        dist.all_to_all_single(expected := torch.empty_like(counts), counts)
        sent, received = counts.tolist(), expected.tolist()
        tokens, first, second = x[0].repeat(sum(sent), 1), *(x.new_empty(sum(received), 4) for _ in range(2))
        dist.all_to_all_single(first, tokens, received, sent)
        dist.all_to_all_single(second, tokens, received, sent, async_op=True).wait()
        return first + second

    def body(rank):
        for tool in ("aot_eager", "export"):
            program = TOOLS[tool](Calls(route), sample(rank, 0))
            for seed in range(4):
                assert torch.equal(program(x := sample(rank, seed)), route(x)), tool

    run_job(body)


def test_make_fx_captures_the_calls_of_backward():
    def body(rank):
        def gradient(x):
            return torch.autograd.grad(differentiated(x).square().sum(), x)[0]

        x = sample(rank, 1).requires_grad_()
        program = make_fx(gradient, tracing_mode="symbolic")(sample(rank, 0).requires_grad_())
        assert torch.equal(program(x), gradient(x))

    run_job(body)


def test_another_rank_world_size_or_a_missing_group_raises():
    def body(_):
        def export(function, **options):
            with torch_ext.dry_run(3, 0), torch_ext.trace_options(**options):
                group = dist.new_group([0, 2])
                return loaded(
                    saved(torch.export.export(Calls(lambda x: function(x, group)), (torch.ones(1),)))
                )

        everyone = export(lambda x, group: reduced(x))
        assert "_c10d_functional.all_reduce.default" in ops_in(everyone)
        for program, job, reason in (
            (everyone, (3, 1), "on rank 0, but is running on rank 1"),
            (everyone, (4, 0), "at world size 3, but is running at world size 4"),
            (export(lambda x, group: reduced(x, group=group)), (3, 0), r"Call dist.new_group\(\[0, 2\]\)"),
        ):
            with torch_ext.dry_run(*job) as log, pytest.raises(RuntimeError, match=reason):
                program(torch.ones(1))
            assert log == []
        with pytest.raises(RuntimeError, match="there is no process group"):
            everyone(torch.ones(1))
        with torch_ext.dry_run(3, 1):
            assert export(lambda x, group: reduced(x), any_rank=True)(torch.ones(1)) == 3

    run_job(body, 1, backend=None)


def test_what_cannot_be_captured_raises_and_says_why():
    def body(rank):
        earlier, method = dist.barrier(async_op=True), dist.group.WORLD.allreduce
        for function, reason in (
            (relies_on_a_barrier, "asynchronous all_reduce that the captured code does not wait for"),
            (uses_the_senders_rank, "recv from any source"),
            (gathers_objects, "Put the data in a tensor and use dist.all_gather"),
            (lambda x: earlier.wait(), "started outside the captured code"),
            (lambda x: method([x]) and x, "looked up before the capture began"),
            (lambda x: reduced(x.to_sparse()), "sparse"),
        ):
            with pytest.raises(RuntimeError, match=reason):
                make_fx(function)(sample(rank, 0))
        assert reduced(torch.ones(1)) == 2

    run_job(body)


def test_schemas_are_as_released_and_documented():
    torch_ext.enable_tracing()
    schemas = sorted(str(schema) for schema in torch._C._jit_get_all_schemas() if "myext_fx::" in schema.name)
    assert_expected_inline(
        "\n".join(schemas),
        """\
myext_fx::bind_group(str group_name, int[]? ranks, int index, int rank, int world_size) -> ()
myext_fx::end_batch(str group_name, str device_type) -> Tensor
myext_fx::start(str form, Tensor[]? outputs, Tensor[]? inputs, str group_name, Tensor? factor, SymInt[]? output_splits, SymInt[]? input_splits, str options) -> Tensor
myext_fx::start_batch(str group_name, str device_type) -> ()
myext_fx::wait(Tensor handle, Tensor[] outputs, int timeout_ms, Tensor[]? after) -> Tensor[]
myext_fx::wait_only(Tensor handle, int timeout_ms, Tensor[]? after) -> ()
myext_fx::write_(Tensor(a!) target, Tensor value) -> ()""",
    )
    manual = (ROOT / "docs/formats.md").read_text()
    assert [schema for schema in schemas if schema not in manual] == []


def stored_program(x):
    """tests/capture/data/format_1.pt2 is this, exported for rank 0 of 2 with torch 2.13."""
    return batched_ring(reduced(x)) + reduced(x, dist.ReduceOp.MAX)


FRESH_PROCESS = """
import sys, torch, torch.distributed as dist, torch_ext
torch_ext.register()
dist.init_process_group("myext", init_method=f"file://{sys.argv[1]}", rank=0, world_size=2)
methods = dict(vars(dist.ProcessGroup))
dist.barrier()
print(sorted(name for name in sys.modules if name.startswith(("torch._dynamo", "torch._inductor", "sympy"))))
print(torch.export.load(sys.argv[2]).module()(torch.tensor([1.0, 2.0])).tolist())
def receive(x):
    dist.recv(x, 1)
    return x + 1
print(torch.compile(receive, fullgraph=True, backend="aot_eager")(torch.zeros(2)).tolist())
print(dict(vars(dist.ProcessGroup)) == methods)
"""


def test_a_fresh_process_runs_the_stored_program_and_imports_no_compiler_before(tmp_path):
    def body(rank):
        if rank == 0:
            return run_python("-c", FRESH_PROCESS, tmp_path / "store", DATA / "format_1.pt2").splitlines()
        dist.init_process_group("myext", init_method=f"file://{tmp_path}/store", rank=1, world_size=2)
        dist.barrier()
        stored_program(torch.tensor([10.0, 0.0]))
        dist.send(torch.tensor([5.0, 6.0]), 0)
        return None

    assert run_job(body, backend=None)[0] == ["[]", "[32.0, 6.0]", "[6.0, 7.0]", "True"]


def test_the_example_exports_in_one_process_and_runs_on_real_ranks(tmp_path):
    def step(name):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(ROOT / "examples/export_ranks.py"))[name](tmp_path)
        return printed.getvalue().splitlines()

    run_job(lambda rank: step("export"), 1, backend=None)
    assert run_job(lambda rank: step("run")) == [
        [f"rank {rank}: the {name} gives eager's result: True" for name in ("mlp", "pipeline")]
        for rank in range(2)
    ]


class WritesToData(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        y, z, gathered = x * 2, x * 3, x.new_zeros(6)
        dist.all_reduce(y.data)
        dist.all_reduce(z.data[1:], async_op=True).wait()
        dist.broadcast(z.data.add_(dist.get_rank()), 1)
        dist.all_gather_into_tensor(gathered.data, y.data)
        dist.all_reduce(self.total.data)
        return torch.cat([y, z, gathered, self.total])


def test_calls_on_data_are_right_under_strict_export_and_refused_otherwise():
    def body(rank):
        x = sample(rank, 0, (3,))
        program = torch.export.export(WritesToData(), (x,), strict=True)
        decomposed = loaded(saved(program)), loaded(saved(program.run_decompositions()))
        for module in decomposed:
            torch.testing.assert_close(module(x + 1), WritesToData()(x + 1), rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="fake tensor in the exported program"):
            torch.export.export(WritesToData(), (x,))

    run_job(body)


def test_a_program_from_a_dry_run_keeps_its_batches():
    def body(rank):
        with torch_ext.dry_run(2):
            return ops_in(torch.export.export(Calls(batched_ring), (sample(0, 0),)))

    [ops] = run_job(body, 1, backend=None)
    ours = [op.split(".")[1] for op in ops if op.startswith("myext_fx")]
    assert ours[1:5] == ["start_batch", "start", "start", "end_batch"]


@pytest.mark.stacks
def test_the_default_onnx_exporter_gets_our_refusal():
    def body(rank):
        x = torch.ones(3)
        assert torch.onnx.export(Calls(torch.neg).eval(), (x,)).model.graph.num_nodes() == 1
        functional = Calls(lambda x: funcol.all_reduce(x, "sum", dist.group.WORLD) + 1)
        for model in (Calls(reduced).eval(), functional.eval(), torch.export.export(Calls(reduced), (x,))):
            with pytest.raises(RuntimeError, match=r"^myext: the model calls a collective") as error:
                torch.onnx.export(model, (x,))
            assert error.value.__context__ is None

    run_job(body, 1)
