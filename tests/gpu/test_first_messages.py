"""Groups whose first GPU call is a send or a recv, so that they have no route."""

import pytest
import torch
import torch.distributed as dist

import torch_ext
from tests import stand_in
from tests.collectives.test_messages import wait_for
from tests.gpu.lateness import COUNT, any_layout, on_late_streams, written_late
from tests.jobs import new_group, on_every_rank
from tests.placements import CUDA_NCCL, NCCL, ROUTES, STAGED, placed
from tests.reference import assert_same


@placed(NCCL, STAGED)
@on_every_rank
def test_they_go_over_nccl_between_two_gpus(job):
    with new_group() as group:
        for _ in range(2):
            received = job.full(0, COUNT)
            sending = dist.P2POp(dist.isend, job.full(job.rank, COUNT), job.next, group)
            wait_for(dist.batch_isend_irecv([sending, dist.P2POp(dist.irecv, received, job.previous, group)]))
            assert_same(received, job.full(job.previous, COUNT))
        if job.placement.gpus[job.rank] != job.placement.gpus[job.next]:
            assert stand_in.nccl_of(group, (job.rank, job.next)).backend.bytes_sent >= 2 * received.nbytes
        else:
            with pytest.raises(KeyError):
                stand_in.nccl_of(group, (job.rank, job.next))


@placed(*ROUTES)
@any_layout
@on_late_streams
def test_posting_does_not_wait_for_the_peer_and_keeps_the_order_of_messages_and_streams(job, step):
    with new_group() as group, torch.Stream(job.device):
        received = [written_late(job, 0, step) for _ in range(3)]
        works = [dist.isend(written_late(job, turn, step), job.next, group) for turn in range(3)]
        dist.barrier()
        futures = [dist.irecv(tensor, job.previous, group).get_future() for tensor in received]
        wait_for([*works, *futures])
        assert_same(torch.cat(received), torch.arange(3.0).repeat_interleave(COUNT))


@placed(*ROUTES)
@on_every_rank
def test_they_keep_apart_from_the_messages_of_cpu_tensors(job):
    with new_group() as group:
        works = [dist.isend(tensor, job.next, group) for tensor in (job.full(1), job.full(2).cpu())]
        for tensor, value in [(job.full(0), 1), (job.full(0).cpu(), 2)]:
            dist.recv(tensor, job.previous, group)
            assert tensor.tolist() == [value] * 4
        wait_for(works)


@placed(*ROUTES)
@on_every_rank
def test_the_first_recv_may_be_from_any_source(job):
    with new_group() as group:
        if job.rank != 0:
            dist.send(job.full(job.rank), 0, group)
        for _ in range(job.size - 1 if job.rank == 0 else 0):
            source = dist.recv(tensor := job.full(0), group=group)
            assert_same(tensor, job.full(source))
        dist.barrier()


@placed(NCCL, CUDA_NCCL)
@on_every_rank
def test_a_callback_of_the_first_message_may_wait_for_the_second(job):
    def receive_more(future):
        dist.recv(tensor := job.full(0), 0, group)
        return tensor + future.value()[0]

    with new_group() as group:
        total = dist.irecv(job.full(0), 0, group).get_future().then(receive_more) if job.rank == 1 else None
        dist.barrier()
        if job.rank == 0:
            wait_for([dist.isend(job.full(value), 1, group) for value in (1, 2)])
        elif job.rank == 1:
            assert_same(total.wait(), job.full(3))
        dist.barrier()


@placed(NCCL, CUDA_NCCL)
@on_every_rank
def test_a_first_recv_that_is_never_answered_ends_with_its_group_and_harms_no_peer(job):
    group = dist.new_group()
    if job.rank == 0:
        work = dist.irecv(job.full(0), 1, group)
        dist.destroy_process_group(group)
        with pytest.raises(dist.DistBackendError, match="ended with a recv pending"):
            work.wait()
    dist.barrier()
    if job.rank != 0:
        assert torch_ext.group_info(group).error is None
        dist.destroy_process_group(group)


@placed(NCCL)
@on_every_rank
def test_the_tags_that_myext_uses_are_refused(job):
    with pytest.raises(ValueError, match="the tag must be above"):
        dist.isend(job.full(0), job.next, tag=-(2**31))
