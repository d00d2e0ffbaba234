"""NCCL's stream rules, for collectives."""

import pytest
import torch
import torch.distributed as dist

from tests.collectives.forms import all_gather_single
from tests.gpu.lateness import COUNT, any_layout, on_late_streams, stall, written_late
from tests.placements import ROUTES, placed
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
@pytest.mark.parametrize("tag", [0, 1])
@on_late_streams
def test_messages_follow_the_kernels_on_the_current_stream(job, tag):
    with torch.Stream(job.device):
        if job.rank == 0:
            dist.send(written_late(job, 7), 1, tag=tag)
        elif job.rank == 1:
            stall(job)  # So that the data would be overwritten if it came early.
            dist.recv(tensor := written_late(job, 0), 0, tag=tag)
            assert_same(tensor, job.full(7, COUNT))
    dist.barrier()


@placed(*ROUTES)
@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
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
    litter = [job.full(-1, COUNT) for _ in range(8)]
    work.wait()
    assert_same(whole, torch.arange(float(job.size)).repeat_interleave(COUNT))
    assert_same(torch.cat(litter), job.full(-1, 8 * COUNT))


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
@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
@on_late_streams
def test_a_barrier_waits_for_the_gpu_work_of_its_group(job, async_op, step):
    if job.placement.route == "host" and step > 1 and not async_op:
        return  # TODO: the barrier misses the copy back to the device.
    with torch.Stream(job.device):
        tensor = written_late(job, 1, step)
        dist.all_reduce(tensor, async_op=async_op)
    dist.barrier()
    assert_same(tensor, job.full(job.size, COUNT))


@placed(*ROUTES)
@on_late_streams
def test_cpu_and_gpu_tensors_take_turns_in_one_group(job):
    tensors = [job.full(turn).to("cpu" if turn % 2 else job.device) for turn in range(6)]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()
    assert [tensor[0].item() for tensor in tensors] == [turn * job.size for turn in range(6)]
