"""dry_run answers collectives as a job of identical ranks would, and leaves nothing behind."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import torch_ext

from .cases import CASES, NOT_ON_GLOO, reduced
from .jobs import BACKEND, on_both_backends, run_job, sample
from .models import ClipLoss, GatheredLinear, ParallelMLP

# In these the ranks differ by more than their input, or a rank receives what it does not hold.
ASYMMETRIC = {"literals", "uneven_all_gather", "send_and_recv", "ring_that_receives_first", "batched_ring"}
ASYMMETRIC |= {"scatter", "nn_functional_lists", "async_collective_that_must_overlap"}


def summary(log):
    return [(call.kind, call.group, call.input_bytes, call.output_bytes) for call in log]


@pytest.mark.parametrize("world_size", [2, 3])
def test_answers_equal_a_real_job_whose_ranks_hold_the_same_data(world_size):
    names = [name for name in CASES if name not in ASYMMETRIC | (NOT_ON_GLOO if BACKEND == "gloo" else set())]

    def run_all(rank):
        return {name: CASES[name](sample(0, 1)) + 0 for name in names}

    for rank, expected in enumerate(run_job(run_all, world_size)):
        with torch_ext.dry_run(world_size, rank):
            torch.testing.assert_close(run_all(rank), expected)


@pytest.mark.parametrize(
    "name", sorted(set(CASES) - {"average_and_premultiplied_sum", "preallocated_outputs"})
)
def test_meta_tensors_give_the_same_shapes_and_log(name):
    outcomes = []
    for device in ("cpu", "meta"):
        with torch_ext.dry_run(world_size=3, rank=1) as log, torch.device(device):
            outcomes.append((CASES[name](torch.ones(6, 4)).shape, log))
    assert outcomes[0] == outcomes[1]
    assert log
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


def test_cost_of_each_kind():
    x, parts = torch.ones(8), [torch.ones(8) for _ in range(4)]
    lines = []
    for rank in (0, 3):
        with torch_ext.dry_run(world_size=4, rank=rank) as log:
            dist.all_reduce(x, dist.ReduceOp.MAX)
            dist.reduce(x, dst=0)
            dist.broadcast(x, src=0)
            dist.all_gather(parts, x)
            dist.gather(x, parts if rank == 0 else None)
            dist.scatter(x, parts if rank == 0 else None)
            dist.reduce_scatter(x, parts)
            dist.all_to_all(parts, parts)
            dist.all_to_all_single(torch.empty(8), x, [5, 1, 1, 1], [5, 1, 1, 1])
            dist.send(x, 1)
            dist.recv(x)
            dist.barrier()
        lines += [
            f"rank {rank} {c.kind}: {c.input_bytes} in, {c.output_bytes} out, {c.ring_bytes} sent, "
            f"{c.reduce_flops} {c.reduce_op}"
            for c in log
        ]
    assert_expected_inline(
        "\n".join(lines),
        """\
rank 0 all_reduce: 32 in, 32 out, 48 sent, 6 MAX
rank 0 reduce: 32 in, 32 out, 0 sent, 8 SUM
rank 0 broadcast: 32 in, 32 out, 32 sent, 0 None
rank 0 all_gather: 32 in, 128 out, 96 sent, 0 None
rank 0 gather: 32 in, 128 out, 0 sent, 0 None
rank 0 scatter: 128 in, 32 out, 96 sent, 0 None
rank 0 reduce_scatter: 128 in, 32 out, 96 sent, 24 SUM
rank 0 all_to_all: 128 in, 128 out, 96 sent, 0 None
rank 0 all_to_all: 32 in, 32 out, 12 sent, 0 None
rank 0 send: 32 in, 0 out, 32 sent, 0 None
rank 0 recv: 0 in, 32 out, 0 sent, 0 None
rank 0 barrier: 0 in, 0 out, 0 sent, 0 None
rank 3 all_reduce: 32 in, 32 out, 48 sent, 6 MAX
rank 3 reduce: 32 in, 32 out, 32 sent, 8 SUM
rank 3 broadcast: 32 in, 32 out, 0 sent, 0 None
rank 3 all_gather: 32 in, 128 out, 96 sent, 0 None
rank 3 gather: 32 in, 0 out, 32 sent, 0 None
rank 3 scatter: 0 in, 32 out, 0 sent, 0 None
rank 3 reduce_scatter: 128 in, 32 out, 96 sent, 24 SUM
rank 3 all_to_all: 128 in, 128 out, 96 sent, 0 None
rank 3 all_to_all: 32 in, 32 out, 28 sent, 0 None
rank 3 send: 32 in, 0 out, 32 sent, 0 None
rank 3 recv: 0 in, 32 out, 0 sent, 0 None
rank 3 barrier: 0 in, 0 out, 0 sent, 0 None""",
    )


def test_what_a_rank_receives_without_holding_it():
    with torch_ext.dry_run(world_size=3, rank=2):
        x, y, objects, chosen, everyone = torch.ones(2), torch.ones(2), [{"a": 1}, "b"], ["mine"], [None] * 3
        assert dist.recv(x) == 1
        dist.scatter(y, src=0)
        dist.broadcast_object_list(objects, src=0)
        dist.scatter_object_list(chosen, src=0)
        dist.all_gather_object(everyone, "c")
    assert (x.tolist(), y.tolist()) == ([0, 0], [0, 0])
    assert (objects, chosen, everyone) == ([{"a": 1}, "b"], ["mine"], ["c"] * 3)


@pytest.mark.parametrize("counter_outside", [False, True])
def test_flop_counter_mode_in_either_order(counter_outside):
    counter, dry_run = FlopCounterMode(display=False), torch_ext.dry_run(world_size=16)
    first, second = (counter, dry_run) if counter_outside else (dry_run, counter)
    with first, second:
        ClipLoss()(sample(0, 0))
    assert counter.get_total_flops() == 2 * (2 * 6 * 4 * 8 + 6 * 8 * 6 * 16)


def test_thop():
    thop = pytest.importorskip("thop")
    model = nn.Sequential(GatheredLinear(), nn.Linear(1, 3))
    with torch_ext.dry_run(world_size=4):
        multiply_adds, _ = thop.profile(model, (torch.ones(100, 10),), verbose=False)
    assert multiply_adds == 100 * 10 + 400 * 3


def test_backward_is_logged():
    with torch_ext.dry_run(world_size=2) as log:
        x = sample(0, 0).requires_grad_()
        funcol.all_gather_tensor(ParallelMLP()(x), 0, dist.group.WORLD).sum().backward()
    assert [call.kind for call in log] == ["all_reduce", "all_gather", "reduce_scatter", "all_reduce"]


def gradient_of_step(model):
    model.zero_grad()
    model(sample(0, 0)).square().sum().backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


@pytest.mark.parametrize("rank", [0, 5])
def test_ddp_built_in_a_pretend_world(rank):
    model = nn.Linear(4, 3)
    expected = gradient_of_step(model)
    with torch_ext.dry_run(world_size=8, rank=rank) as log:
        wrapper = DistributedDataParallel(model)
        for _ in range(3):
            log.clear()
            torch.testing.assert_close(gradient_of_step(wrapper), expected)
    assert summary(log) == [("all_reduce", tuple(range(8)), 60, 60)]


@on_both_backends
@pytest.mark.parametrize("world_size", [None, 8])
@pytest.mark.parametrize("steps_before", [0, 1, 2])
def test_one_rank_takes_a_dry_ddp_step_and_training_goes_on(backend, world_size, steps_before):
    def body(rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, affine=False), nn.Linear(3, 1, bias=False))
        expected = gradient_of_step(model)
        wrapper = DistributedDataParallel(model)
        for _ in range(steps_before):
            gradient_of_step(wrapper)
        if rank == 0:
            with torch_ext.dry_run(world_size) as log:
                with wrapper.no_sync():
                    gradient_of_step(wrapper)
                torch.testing.assert_close(gradient_of_step(wrapper), expected)
                with torch.no_grad():
                    wrapper(sample(0, 0))
            reductions = [call for call in summary(log) if call[0] == "all_reduce"]
            assert reductions == [("all_reduce", tuple(range(world_size or 2)), 72, 72)]
        for _ in range(3):
            torch.testing.assert_close(gradient_of_step(wrapper), expected)

    run_job(body, 2, backend)


@on_both_backends
def test_a_live_job_is_untouched_by_one_ranks_groups_and_errors(backend):
    def body(rank):
        world, pair = dist.group.WORLD, dist.new_group([0, 1])
        if rank == 1:
            with pytest.raises(KeyError), torch_ext.dry_run() as log:
                assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (1, 2, backend)
                reduced(torch.ones(1), group=dist.new_group([0, 1], backend="gloo"))
                with torch_ext.dry_run(world_size=6, rank=0):
                    assert (dist.get_rank(world), dist.get_world_size(world), pair.rank()) == (0, 6, 0)
                    assert [reduced(torch.ones(1), group=group) for group in (world, pair)] == [6, 2]
                with torch_ext.dry_run(world_size=1), pytest.raises(RuntimeError, match="not fit"):
                    reduced(torch.ones(1), group=pair)
                raise KeyError
            assert [len(call.group) for call in log] == [2, 6, 2]
        groups = (None, pair, dist.new_group([0, 1]))
        return [reduced(torch.tensor(rank + 1), group=group).item() for group in groups]

    assert run_job(body, 2, backend) == [[3, 3, 3]] * 2


def test_torch_is_left_as_it_was():
    def state():
        patched = c10d._world, c10d._new_process_group_helper, dict(vars(dist.ProcessGroup))
        hooks = dict(nn.modules.module._global_forward_pre_hooks)
        return patched, hooks, dict(c10d._world.pg_map), c10d._world.group_count, dict(dist.Backend._plugins)

    torch_ext.enable_tracing()
    before = state()
    with pytest.raises(KeyError), torch_ext.dry_run(world_size=4):
        group = dist.new_group([0, 3])
        raise KeyError
    assert state() == before
    assert not dist.is_initialized()
    assert torch._C._len_torch_dispatch_stack() == 0
    with pytest.raises(RuntimeError, match="FakeProcessGroup"):
        group.allreduce([torch.ones(1)])


def test_each_thread_has_its_own_world():
    all_inside = threading.Barrier(3, timeout=30)

    def work(world_size):
        with torch_ext.dry_run(world_size) as log:
            all_inside.wait()
            total = reduced(torch.ones(1)).item()
            all_inside.wait()
        return total, len(log)

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(work, [2, 5])
        all_inside.wait()
        was_initialized = dist.is_initialized()
        all_inside.wait()
        assert (list(results), was_initialized) == ([(2, 1), (5, 1)], False)


def test_device_mesh_and_dtensor():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    with torch_ext.dry_run(world_size=8, rank=5) as log:
        mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("data", "tensor"))
        model = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 4))
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        log.clear()
        model(sample(0, 0)).sum()
    assert summary(log) == [("all_reduce", (4, 5, 6, 7), 96, 96)]


def test_a_collective_inside_a_custom_op_under_inference_mode():
    op = torch.library.custom_op(
        "tracing_tests::total", lambda x: reduced(x), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    with torch_ext.dry_run(world_size=3) as log, torch.inference_mode():
        assert op(torch.ones(1)) == 3
    assert len(log) == 1


def test_bad_arguments():
    messages = []
    for arguments in [(0,), (2, 2), (None, -1), (2.0,)]:
        with pytest.raises((TypeError, ValueError)) as error, torch_ext.dry_run(*arguments):
            pass
        messages.append(str(error.value))
    with pytest.raises(ValueError) as error, torch_ext.dry_run(4):
        dist.all_gather_into_tensor(torch.empty(4), torch.ones(2))
    assert_expected_inline(
        "\n".join([*messages, str(error.value)]),
        """\
myext: world_size must be at least 1, but is 0
myext: rank must be from 0 to 1 at this world size, but is 2
myext: rank must be from 0 to 0 at this world size, but is -1
myext: world_size must be an int or None, but is 2.0
myext: all_gather: the output has size [4], but must hold 4 tensors of size [2]""",
    )


def test_receives_from_any_source_can_be_waited_for_when_only_cpp_holds_them():
    """As in the replay of a trace."""
    with torch_ext.dry_run(world_size=3):
        boxed = [dist.irecv(torch.ones(2)).boxed() for _ in range(2)]
        works = [dist.Work.unbox(each) for each in boxed]
        assert [(work.wait(timedelta(seconds=5)), work._source_rank()) for work in works] == [(True, 2)] * 2
