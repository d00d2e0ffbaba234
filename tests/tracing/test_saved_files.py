"""The stored format, and the checks that keep a file from running where it would be wrong."""
# ruff: noqa: E501 - pinned output cannot be wrapped

import io
import re
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as dist_nn
from expecttest import assert_expected_inline

import torch_ext
from tests.torchscript import needs_torchscript

from .cases import CASES, reduced
from .jobs import DATA, ROOT, Calls, cause, loaded, on_both_backends, run_job, run_python, sample, saved
from .models import SumOverRanks

pytestmark = needs_torchscript


def file_of(function, world_size, rank=0, **options):
    with torch_ext.dry_run(world_size, rank), torch_ext.trace_options(**options):
        return saved(torch.jit.trace(Calls(function), torch.ones(6, 4)))


def refusal(data):
    with pytest.raises(RuntimeError) as error:
        torch.jit.freeze(loaded(data).eval())(torch.ones(6, 4))
    return cause(error)


def test_schemas_are_as_released_and_documented():
    torch_ext.enable_tracing()
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("myext::")]
    schemas = sorted(schema.replace("__torch__.torch.classes.c10d.", "") for schema in schemas)
    assert_expected_inline(
        "\n".join(schemas),
        """\
myext::all_gather(Tensor[] outputs, Tensor[] inputs, str group, bool async_op, int timeout_ms) -> Work
myext::all_gather_coalesced(Tensor[] outputs, Tensor[] inputs, str group, bool async_op, int timeout_ms) -> Work
myext::all_gather_single(Tensor[] outputs, Tensor[] inputs, str group, bool async_op, int timeout_ms) -> Work
myext::all_gather_single_coalesced(Tensor[] outputs, Tensor[] inputs, str group, bool async_op, int timeout_ms) -> Work
myext::all_reduce(Tensor[] outputs, Tensor[] inputs, str group, str reduce_op, Tensor? factor, bool async_op, int timeout_ms) -> Work
myext::all_reduce_coalesced(Tensor[] outputs, Tensor[] inputs, str group, str reduce_op, Tensor? factor, bool async_op, int timeout_ms) -> Work
myext::all_to_all(Tensor[] outputs, Tensor[] inputs, str group, bool async_op, int timeout_ms) -> Work
myext::all_to_all_single(Tensor[] outputs, Tensor[] inputs, str group, int[] output_splits, int[] input_splits, bool async_op, int timeout_ms) -> Work
myext::barrier(Tensor[] outputs, Tensor[] inputs, str group, int[] device_ids, bool async_op, int timeout_ms) -> Work
myext::broadcast(Tensor[] outputs, Tensor[] inputs, str group, int root, bool async_op, int timeout_ms) -> Work
myext::differentiable(str name, Tensor[] tensors, str group, str arguments) -> Tensor[]
myext::end_coalescing(str group, str device_type) -> Work
myext::forward_only(Tensor(a) output, Tensor[] inputs, str function) -> Tensor(a)
myext::gather(Tensor[] outputs, Tensor[] inputs, str group, int root, bool async_op, int timeout_ms) -> Work
myext::gather_single(Tensor[] outputs, Tensor[] inputs, str group, int root, bool async_op, int timeout_ms) -> Work
myext::group(int[] ranks, int index, int rank, int world_size) -> str
myext::monitored_barrier(Tensor[] outputs, Tensor[] inputs, str group, bool wait_all_ranks, int timeout_ms) -> Work
myext::recv(Tensor[] outputs, Tensor[] inputs, str group, int peer, int tag) -> Work
myext::recv_any_source(Tensor[] outputs, Tensor[] inputs, str group, int tag) -> Work
myext::reduce(Tensor[] outputs, Tensor[] inputs, str group, int root, str reduce_op, Tensor? factor, bool async_op, int timeout_ms) -> Work
myext::reduce_scatter(Tensor[] outputs, Tensor[] inputs, str group, str reduce_op, Tensor? factor, bool async_op, int timeout_ms) -> Work
myext::reduce_scatter_single(Tensor[] outputs, Tensor[] inputs, str group, str reduce_op, Tensor? factor, bool async_op, int timeout_ms) -> Work
myext::reduce_scatter_single_coalesced(Tensor[] outputs, Tensor[] inputs, str group, str reduce_op, Tensor? factor, bool async_op, int timeout_ms) -> Work
myext::scatter(Tensor[] outputs, Tensor[] inputs, str group, int root, bool async_op, int timeout_ms) -> Work
myext::send(Tensor[] outputs, Tensor[] inputs, str group, int peer, int tag) -> Work
myext::start_coalescing(str group, str device_type) -> ()
myext::wait(Work work, int timeout_ms) -> ()
myext::wait_tensor(Tensor tensor) -> Tensor
myext::written_(Tensor(a!) tensor) -> Tensor(a!)""",
    )
    manual = (ROOT / "docs/formats.md").read_text()
    for names, fields in re.findall(r"^\| (`\w+`.*) \| `(.+)` \|$", manual, re.MULTILINE):
        for name in re.findall(r"\w+", names):
            manual += f"myext::{name}(Tensor[] outputs, Tensor[] inputs, str group, {fields}) -> Work"
    assert [schema for schema in schemas if schema not in manual] == []


def test_graph_of_an_async_all_gather():
    def function(x):
        parts = [torch.empty_like(x), torch.empty_like(x)]
        work = dist.all_gather(parts, x, async_op=True)
        y = x.relu()
        work.wait()
        return parts[1] + y

    with torch_ext.dry_run(world_size=2, rank=1):
        code = torch.jit.trace(function, torch.ones(2)).code
    assert_expected_inline(
        re.sub(r"empty_like\(x, .*", "empty_like(x)", code),
        """\
def function(x: Tensor) -> Tensor:
  operand = torch.empty_like(x)
  operand0 = torch.empty_like(x)
  _0 = ops.myext.group(annotate(List[int], []), 0, 1, 2)
  operand1 = ops.myext.written_(operand)
  operand2 = ops.myext.written_(operand0)
  _1 = ops.myext.all_gather([operand1, operand2], [x], _0, True, -1)
  y = torch.relu(x)
  ops.myext.wait(_1, 0)
  return torch.add(operand2, y)
""",
    )


def test_graph_of_differentiable_collectives():
    def function(x):
        return dist_nn.all_reduce(funcol.all_reduce(x, "sum", dist.group.WORLD), group=dist.group.WORLD)

    with torch_ext.dry_run(world_size=2):
        assert_expected_inline(
            torch.jit.trace(function, torch.ones(2)).code,
            """\
def function(x: Tensor) -> Tensor:
  _0 = "[{\\"tensor\\": 0}, \\"sum\\", {\\"group\\": \\"name\\"}]"
  _1 = "[{\\"reduce_op\\": \\"SUM\\", \\"factor\\": null}, {\\"group\\": \\"object\\"}, {\\"tensor\\": 0}]"
  _2 = ops.myext.group(annotate(List[int], []), 0, 0, 2)
  _3 = ops.myext.differentiable("_c10d_functional::all_reduce", [x], _2, _0)
  operand, = _3
  operand0 = ops.myext.wait_tensor(operand)
  _4 = ops.myext.group(annotate(List[int], []), 0, 0, 2)
  _5 = ops.myext.differentiable("nn.all_reduce", [operand0], _4, _1)
  _6, = _5
  return _6
""",
        )


def stored_program(x):
    """The source of data/format_1.pt, which is `file_of(stored_program, 2, any_rank=True, inline_functions=True)`."""
    gathered = x.new_empty(12, 4)
    work = dist.all_gather_into_tensor(gathered, x, async_op=True)
    dist.barrier()
    work.wait()
    largest = reduced(x, dist.ReduceOp.MAX)
    total = funcol.all_reduce(x, "sum", dist.group.WORLD) + dist_nn.all_reduce(x, group=dist.group.WORLD)
    return torch.cat([gathered, largest, total + SumOverRanks.apply(x)])


@on_both_backends
def test_a_file_saved_by_the_first_release_still_runs(backend):
    a, b = sample(0, 1), sample(1, 1)
    results = run_job(lambda rank: torch.jit.load(DATA / "format_1.pt")(sample(rank, 1)), 2, backend)
    torch.testing.assert_close(results, [torch.cat([a, b, a.maximum(b), 3 * (a + b)])] * 2)


def test_a_new_interpreter_needs_only_enable_tracing_and_it_stays_light():
    printed = run_python(
        "-c",
        f"""
import sys, torch, torch_ext
torch_ext.enable_tracing()
print([name for name in ("fvcore", "mmengine", "torch._dynamo", "torch_ext._backend.build.loader") if name in sys.modules])
module = torch.jit.load({str(DATA / "format_1.pt")!r})
with torch_ext.dry_run(world_size=2):
    print(module(torch.ones(6, 4)).sum().item())
    import torch.distributed.nn.functional as dist_nn
    print(torch.jit.trace(lambda x: dist_nn.all_reduce(x), torch.ones(1)).graph.findAllNodes("prim::PythonOp"))
""",
    )
    assert printed.splitlines() == ["[]", str(48.0 + 24 + 6 * 24), "[]"]


def test_another_rank_is_refused():
    files = [file_of(reduced, 2, rank) for rank in range(2)]
    assert_expected_inline(
        run_job(lambda rank: refusal(files[1 - rank]), 2)[1],
        """myext: this graph was traced on rank 0, but is running on rank 1. Save one file per rank, or trace under torch_ext.trace_options(any_rank=True) if the graph is the same on every rank""",
    )


@pytest.mark.parametrize("any_rank", [False, True])
def test_another_world_size_is_refused(any_rank):
    data = file_of(reduced, 4, any_rank=any_rank)
    assert_expected_inline(
        run_job(lambda rank: refusal(data), 1)[0],
        """myext: this graph was traced at world size 4, but is running at world size 1. Trace it again at this size""",
    )


def test_no_process_group_is_refused():
    assert_expected_inline(
        refusal(file_of(reduced, 2)),
        """myext: this graph communicates in a world of 2, but there is no process group. Call init_process_group before running it""",
    )


@on_both_backends
def test_subgroups_are_found_by_their_members_whatever_the_order_of_creation(backend):
    def trace(rank):
        pair, _ = dist.new_group([0, 2]), dist.new_group([1, 2])

        def function(x):
            y = reduced(x, group=pair)
            dist.broadcast(y, src=2, group=pair)
            return funcol.all_reduce(y, "sum", pair) + 0

        return None if rank == 1 else saved(torch.jit.trace(Calls(function), sample(rank, 0)))

    files = run_job(trace, 3, backend)

    def replay(rank):
        dist.new_group([1, 2])
        message = refusal(files[0]) if rank == 0 else None
        dist.new_group([0, 2])
        return message, None if rank == 1 else loaded(files[rank])(sample(rank, 1))

    (message, first), _, (_, last) = run_job(replay, 3, backend)
    torch.testing.assert_close([first, last], [2 * (sample(0, 1) + sample(2, 1))] * 2)
    assert_expected_inline(
        message,
        """myext: this graph communicates in the group of ranks [0, 2], but rank 0 is in no such group. Call dist.new_group([0, 2]) before running it""",
    )


def test_groups_with_the_same_members_stay_apart():
    def body(rank):
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]

        def function(x):
            tensors = [x + 1, x * 5]
            works = [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in (rank, 1 - rank)]
            for work in works:
                work.wait()
            return torch.stack(tensors)

        return loaded(saved(torch.jit.trace(Calls(function), sample(rank, 0))))(sample(rank, 1))

    total = sample(0, 1) + sample(1, 1)
    torch.testing.assert_close(run_job(body, 2), [torch.stack([total + 2, total * 5])] * 2)


def test_a_trace_follows_the_batch_size():
    files = [file_of(CASES["all_gather_into_tensor"], 2, rank) for rank in range(2)]
    results = run_job(lambda rank: loaded(files[rank])(sample(rank, 1, (9, 4))), 2)
    torch.testing.assert_close(results[0], torch.cat([sample(rank, 1, (9, 4)) for rank in range(2)]))


def test_a_buffer_reduced_in_place_keeps_its_state_when_frozen():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.ones(1))

        def forward(self, x):
            dist.all_reduce(self.count)
            return x * self.count

    with torch_ext.dry_run(world_size=2):
        frozen = torch.jit.freeze(torch.jit.trace(Counter().eval(), torch.ones(1), check_trace=False))
        assert [frozen(torch.ones(1)).item() for _ in range(3)] == [4, 8, 16]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("all_gather_object", lambda: dist.all_gather_object([None, None], "a")),
        ("gather_object", lambda: dist.gather_object("a", [None, None])),
        ("broadcast_object_list", lambda: dist.broadcast_object_list(["a"], src=1)),
        ("scatter_object_list", lambda: dist.scatter_object_list([None], ["a", "b"])),
        ("send_object_list", lambda: dist.send_object_list(["a"], dst=1)),
        ("recv_object_list", lambda: dist.recv_object_list([None], src=1)),
    ],
)
def test_object_collectives_raise_before_communicating(name, call):
    with torch_ext.dry_run(world_size=2) as log, pytest.raises(RuntimeError) as error:
        torch.jit.trace(lambda x: call() or x + 1, torch.ones(1))
    assert log == []
    assert cause(error) == (
        f"myext: dist.{name} cannot be traced: every replay would return the objects of this call. Put the "
        f"data in a tensor and use dist.{name.split('_object')[0]}, or call it outside the traced code"
    )


def test_a_literal_that_was_accumulated_into_is_refused():
    def function(x):
        total = torch.tensor([0.0])
        total += x.sum()
        dist.all_reduce(total)
        return total

    with pytest.raises(RuntimeError) as error:
        file_of(function, 2)
    assert_expected_inline(
        cause(error),
        """myext: a collective writes to a torch.tensor(...) that aten::add_ has changed. The tracer keeps that tensor as a constant, so replays would drift. Make it with torch.zeros or torch.full""",
    )


def test_onnx_export_is_refused():
    with torch_ext.dry_run(world_size=2), pytest.raises(RuntimeError, match="cannot be exported to ONNX"):
        torch.onnx.export(Calls(reduced), (torch.ones(1),), io.BytesIO(), dynamo=False)


@on_both_backends
def test_a_batch_of_sends_replays_whether_or_not_the_backend_coalesces(backend):
    def trace(rank):
        return saved(torch.jit.trace(Calls(CASES["batched_ring"]), sample(rank, 0)))

    files = run_job(trace, 2)
    results = run_job(lambda rank: loaded(files[rank])(sample(rank, 1)), 2, backend)
    torch.testing.assert_close(results, [2 * sample(1, 1), 2 * sample(0, 1)])


def test_a_sparse_all_reduce_replays():
    def body(rank):
        traced = torch.jit.trace(Calls(lambda x: reduced(x.relu().to_sparse()).to_dense()), sample(rank, 0))
        return loaded(saved(traced))(sample(rank, 1))

    torch.testing.assert_close(run_job(body, 2)[0], sample(0, 1).relu() + sample(1, 1).relu())


def test_a_replay_never_returns_what_is_still_in_flight():
    works = []

    def leaves_the_wait_to_its_caller(x):
        works.append(dist.all_reduce(y := x.clone(), async_op=True))
        return y

    def body(rank):
        with torch_ext.dry_run():
            traced = torch.jit.trace(leaves_the_wait_to_its_caller, torch.ones(2), check_trace=False)
        time.sleep(0.2 * rank)
        return traced(torch.ones(2)).tolist()

    assert run_job(body, 2) == [[2, 2]] * 2


def test_a_wait_on_the_other_side_of_a_function_is_refused():
    works = []

    class Start(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            works.append(dist.all_reduce(y := x.clone(), async_op=True))
            return y

    def waits_outside(x):
        y = Start.apply(x)
        works.pop().wait()
        return y

    with torch_ext.dry_run(2), pytest.raises(RuntimeError, match=r"one side of an autograd\.Function"):
        torch.jit.trace(waits_outside, torch.ones(2))
