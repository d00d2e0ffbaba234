"""NCCL's stream rules, for send and recv."""

import pytest
import torch
import torch.distributed as dist

from tests.collectives.test_messages import pass_along, wait_for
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
from tests.gpu.lone_calls import warm_up
from tests.jobs import new_group, on_every_rank
from tests.placements import CUDA_NCCL, NCCL, ROUTES, SHARED, STAGED, placed
from tests.reference import assert_same

any_tag = pytest.mark.parametrize("tag", [0, 1])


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
@any_layout
@pytest.mark.parametrize("dropped", [False, True], ids=["kept", "dropped"])
@on_late_streams
def test_the_allocator_does_not_reuse_what_a_recv_has_yet_to_write(job, dropped, step):
    pass_along(job, job.full(0), job.full(0), 0)
    if job.rank == 1:
        dist.irecv(tensor := job.full(0, step * COUNT)[::step], 0)
        tensor = None if dropped else tensor
    with litter(job):
        dist.barrier()
        if job.rank == 0:
            dist.send(job.full(7, COUNT), 1)
    assert job.rank != 1 or dropped or tensor.tolist() == [7] * COUNT


@placed(NCCL, CUDA_NCCL)
@on_late_streams
def test_a_recv_may_be_awaited_after_its_group_is_destroyed(job):
    with new_group() as group:
        warm_up(job, group)
        if job.rank == 0:
            dist.send(job.full(7), 1, group)
        elif job.rank == 1:
            work = dist.irecv(tensor := job.full(0, 8)[::2], 0, group)
    if job.rank == 1:
        work.wait()
        assert_same(tensor, job.full(7))


@placed(NCCL, CUDA_NCCL)
@on_late_streams
def test_the_future_of_a_batch_on_nccl_orders_the_stream(job):
    received = written_late(job, 0)
    batch = [
        dist.P2POp(dist.irecv, received, job.previous),
        dist.P2POp(dist.isend, job.full(7, COUNT), job.next),
    ]
    (work,) = dist.batch_isend_irecv(batch)
    with torch.Stream(job.device):
        work.get_future().wait()
        assert_same(received.clone(), job.full(7, COUNT))


@placed(NCCL)
@on_every_rank
def test_pending_strided_recvs_hold_up_no_collective(job):
    """More of them than the pool has streams."""
    pass_along(job, job.full(0), job.full(0), 0)
    tensors = [job.full(0, 8)[::2] for _ in range(40)]
    works = [dist.irecv(tensor, job.previous) for tensor in tensors]
    dist.all_reduce(total := job.full(1), async_op=True).wait()
    assert_same(total, job.full(job.size))
    works += [dist.isend(job.full(turn), job.next) for turn in range(len(tensors))]
    wait_for(works)
    assert [tensor[0].item() for tensor in tensors] == list(range(len(tensors)))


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
