"""NCCL's stream rules, for collectives."""

import pytest
import torch
import torch.distributed as dist

from tests.collectives.forms import PRIMITIVES, Case, all_gather_single, check
from tests.gpu.lateness import (
    COUNT,
    any_layout,
    any_mode,
    litter,
    on_late_streams,
    on_other_gpu,
    stall,
    synchronize,
    written_late,
)
from tests.placements import NCCL, ROUTES, SHARED, STAGED, placed
from tests.reference import assert_same


@placed(*ROUTES)
@any_layout
@pytest.mark.parametrize("finish", ["blocking", "wait", "future", "callback"])
@on_late_streams
def test_a_collective_follows_the_kernels_on_the_current_stream_and_precedes_later_ones(job, finish, step):
    with torch.Stream(job.device):
        tensor = written_late(job, 1, step)
        work = dist.all_reduce(tensor, async_op=finish != "blocking")
        if finish == "wait":
            work.wait()
        elif finish == "future":
            work.get_future().wait()
        elif finish == "callback":
            tensor = work.get_future().then(lambda future: future.value()[0].clone()).wait()
        assert_same(tensor + 1, job.full(job.size + 1, COUNT))


# Calls in which rank 0 gets the others' tensors, or they get rank 0's: so some ranks only give.
ONE_WAY = {
    "gather": lambda tensor, pieces, **options: dist.gather(tensor, pieces, 0, **options),
    "reduce": lambda tensor, pieces, **options: dist.reduce(tensor, 0, dist.ReduceOp.SUM, **options),
    "broadcast": lambda tensor, pieces, **options: dist.broadcast(tensor, 0, **options),
    "scatter": lambda tensor, pieces, **options: dist.scatter(tensor, pieces, 0, **options),
}


@placed(*ROUTES)
@pytest.mark.parametrize("finish", ["wait", "future", "joint future"])
@on_late_streams
def test_an_input_may_be_overwritten_once_its_call_has_been_waited_for(job, finish):
    values = range(1, job.size + 1)
    for name, call in ONE_WAY.items():
        tensor = job.full(job.rank + 1)
        pieces = (
            [job.full(-value if name == "gather" else value) for value in values] if job.rank == 0 else None
        )
        if finish == "joint future":
            dist.group.WORLD._start_coalescing(job.device)
            dist.all_reduce(torch.zeros(1), async_op=True).wait()
        work = call(tensor, pieces, async_op=True)
        if finish == "joint future":
            work = dist.group.WORLD._end_coalescing(job.device)
        (work if finish == "wait" else work.get_future()).wait()
        result = torch.cat(pieces) if name == "gather" and pieces else tensor.clone()
        for given in [tensor, *(pieces or [])]:
            given.fill_(-1)
        synchronize(job)
        if name in ("broadcast", "scatter"):
            assert_same(result, job.full(1 if name == "broadcast" else job.rank + 1))
        elif job.rank == 0:
            expected = [job.full(value) for value in (values if name == "gather" else [sum(values)])]
            assert_same(result, torch.cat(expected))


@placed(*ROUTES)
@on_late_streams
def test_an_input_outlives_a_wait_on_another_stream(job):
    whole, tensor = job.full(0, COUNT * job.size), job.full(job.rank, COUNT)
    if job.rank != 0:
        stall(job)
    work = all_gather_single(whole, tensor, async_op=True)
    with torch.Stream(job.device):
        work.wait()
    del tensor
    with litter(job):
        pass
    assert_same(whole, torch.arange(float(job.size)).repeat_interleave(COUNT))


@placed(*ROUTES)
@any_layout
@on_late_streams
def test_wait_orders_the_stream_that_is_current_then(job, step):
    with torch.Stream(job.device):
        tensor = written_late(job, 1, step)
        work = dist.all_reduce(tensor, async_op=True)
    with torch.Stream(job.device):
        work.wait()
        assert_same(tensor.clone(), job.full(job.size, COUNT))


@placed(*ROUTES)
@any_mode
@on_late_streams
def test_calls_from_several_streams_do_not_mix(job, async_op):
    pending = []
    for turn in range(8):
        with (stream := torch.Stream(job.device)):
            slow = (turn + job.rank) % 3 == 0
            tensor = written_late(job, turn) if slow else job.full(turn, COUNT)
            pending.append((stream, tensor, dist.all_reduce(tensor, async_op=async_op)))
    for turn, (stream, tensor, work) in enumerate(pending):
        with stream:
            if async_op:
                work.wait()
            assert_same(tensor, job.full(turn * job.size, COUNT))


@placed(*ROUTES)
@any_layout
@on_late_streams
def test_the_allocator_does_not_reuse_an_input_that_is_still_needed(job, step):
    whole = job.full(0, COUNT * job.size * step)[::step]
    if job.rank != 0:
        stall(job)
    work = all_gather_single(whole, job.full(job.rank, COUNT), async_op=True)
    with litter(job):
        work.wait()
    assert_same(whole, torch.arange(float(job.size)).repeat_interleave(COUNT))


@placed(*ROUTES)
@on_late_streams
def test_the_allocator_does_not_reuse_an_output_that_is_still_to_be_written(job):
    kept = job.full(1, COUNT)
    if job.rank != 0:
        stall(job)
    dist.all_gather([job.full(0, COUNT) for _ in range(job.size)], kept, async_op=True)
    with litter(job):
        dist.barrier()


@placed(*ROUTES)
@any_layout
@any_mode
@on_late_streams
def test_a_call_follows_the_call_before_from_another_stream(job, async_op, step):
    with torch.Stream(job.device):
        tensor = written_late(job, 1, step)
        dist.all_reduce(tensor, async_op=async_op)
    with torch.Stream(job.device):
        dist.all_reduce(tensor[::2])
        assert_same(tensor[::2], job.full(job.size**2, COUNT // 2))


@placed(*ROUTES)
@any_mode
@on_late_streams
def test_an_uneven_all_gather_precedes_later_kernels(job, async_op):
    check(job, Case("all_gather_uneven", async_op=async_op))


@placed(SHARED, NCCL, STAGED)
@any_mode
@on_late_streams
def test_tensors_may_be_on_another_gpu_than_the_first(job, async_op):
    other = on_other_gpu(job)
    with torch.Stream(job.device), torch.Stream(other.device):
        check(other, *(Case(form, async_op=async_op) for form in PRIMITIVES))


@placed(*ROUTES)
@on_late_streams
def test_an_async_call_does_not_hold_up_the_host_or_the_current_stream(job, tmp_path):
    tensor = job.full(1) + 0  # Loading a kernel for the first time may wait for the whole device.
    store = dist.FileStore(str(tmp_path / "store"), -1)
    if job.rank != 0:
        store.wait(["computed"])
    work = dist.all_reduce(tensor, async_op=True)
    if job.rank == 0:
        assert (job.full(1) + 1).tolist() == [2] * 4
        store.set("computed", "")
    work.wait()
    assert_same(tensor, job.full(job.size))


@placed(*ROUTES)
@any_layout
@any_mode
@on_late_streams
def test_a_barrier_waits_for_the_gpu_work_of_its_group(job, async_op, step):
    with torch.Stream(job.device):
        tensor = written_late(job, 1, step)
        dist.all_reduce(tensor, async_op=async_op)
    dist.barrier()
    assert_same(tensor, job.full(job.size, COUNT))


@placed(*ROUTES)
@on_late_streams
def test_a_barrier_waits_for_a_sparse_all_reduce(job):
    with torch.Stream(job.device):
        tensor = job.full(job.rank + 1).cpu().to_sparse().to(job.device)
        dist.all_reduce(tensor)
    dist.barrier()
    assert_same(tensor.to_dense(), job.full(sum(range(job.size + 1))))


@placed(*ROUTES)
@on_late_streams
def test_cpu_and_gpu_tensors_take_turns_in_one_group(job):
    tensors = [job.full(turn).to("cpu" if turn % 2 else job.device) for turn in range(6)]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()
    assert [tensor[0].item() for tensor in tensors] == [turn * job.size for turn in range(6)]
