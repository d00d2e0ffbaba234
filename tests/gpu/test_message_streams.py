"""NCCL's stream rules, for send and recv."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from tests import stand_in
from tests.gpu.lateness import (
    COUNT,
    any_layout,
    litter,
    on_late_streams,
    on_other_gpu,
    stall,
    synchronize,
    written_late,
)
from tests.jobs import new_group
from tests.placements import NCCL, ROUTES, SHARED, STAGED, placed
from tests.reference import assert_same

any_tag = pytest.mark.parametrize("tag", [0, 1])


@contextlib.contextmanager
def side_streams_held(job):
    """Holds up myext's own streams, which all have a high priority, and not the stand-in NCCL's."""
    with contextlib.ExitStack() as gates:
        for _ in range(32):
            with torch.Stream(job.device, priority=-1):
                gates.enter_context(stand_in.gate())
        yield


@placed(*ROUTES)
@any_tag
@any_layout
@on_late_streams
def test_messages_follow_the_kernels_on_the_current_stream_and_precede_later_ones(job, tag, step):
    with torch.Stream(job.device):
        if job.rank == 0:
            dist.send(written_late(job, 7, step), 1, tag=tag)
        elif job.rank == 1:
            stall(job)  # So that the data would be overwritten if it came early.
            dist.recv(tensor := written_late(job, 0, step), 0, tag=tag)
            assert_same(tensor, job.full(7, COUNT))
    dist.barrier()


@placed(SHARED, NCCL, STAGED)
@on_late_streams
def test_a_recv_on_another_gpu_than_the_first_follows_the_kernels_on_both(job):
    other = on_other_gpu(job)
    with torch.Stream(job.device), torch.Stream(other.device):
        if job.rank == 0:
            dist.send(job.full(7, COUNT), 1)
        elif job.rank == 1:
            tensor, source = written_late(other, 0), job.full(3, COUNT)
            synchronize(job)
            copy = source.clone()
            del source  # Its memory is the next to be handed out.
            work = dist.irecv(tensor, 0)
            with torch.Stream(job.device), torch.Stream(other.device):
                work.wait()
                synchronize(other)
            assert_same(copy, job.full(3, COUNT))
            assert_same(tensor, other.full(7, COUNT))
    dist.barrier()


@placed(NCCL)
@pytest.mark.parametrize("dropped", [False, True], ids=["kept", "dropped"])
@on_late_streams
def test_the_allocator_does_not_reuse_what_a_strided_recv_has_yet_to_copy(job, dropped):
    if job.rank == 0:
        dist.send(job.full(7, COUNT), 1)
        dist.send(job.full(8), 1)
    elif job.rank == 1:
        tensor = job.full(0, 2 * COUNT)[::2]
        with contextlib.ExitStack() as after_the_copy, side_streams_held(job):
            dist.irecv(tensor, 0)
            dist.recv(job.full(0), 0)  # The group forgets the first message, which has arrived after this.
            synchronize(job)
            tensor = None if dropped else tensor
            after_the_copy.enter_context(litter(job))
        assert dropped or tensor.tolist() == [7] * COUNT
    dist.barrier()


@placed(NCCL)
@on_late_streams
def test_a_recv_may_be_awaited_after_its_group_is_destroyed(job):
    with contextlib.ExitStack() as gates:
        with new_group() as group:
            job.check_group(group)
            if job.rank == 0:
                for _ in range(2):
                    dist.send(job.full(7), 1, group)
            elif job.rank == 1:
                gates.enter_context(side_streams_held(job))
                work = dist.irecv(tensor := job.full(0, 8)[::2], 0, group)
                dist.recv(job.full(0), 0, group)
        if job.rank != 1:
            return
        work.wait()
        copy = tensor.clone()
    assert_same(copy, job.full(7))


@placed(NCCL)
@on_late_streams
def test_the_future_of_a_batch_covers_all_its_messages(job):
    received = {tag: written_late(job, 0) for tag in (0, 1)}
    batch = [dist.P2POp(dist.irecv, tensor, job.previous, tag=tag) for tag, tensor in received.items()]
    batch.append(dist.P2POp(dist.isend, job.full(7, COUNT), job.next))
    (work,) = dist.batch_isend_irecv(batch)
    future = work.get_future()
    dist.barrier()  # So the message that NCCL does not carry is the one that completes the future.
    dist.send(job.full(7, COUNT), job.next, tag=1)
    with torch.Stream(job.device):
        future.wait()
        assert_same(torch.cat(list(received.values())), job.full(7, 2 * COUNT))
