"""What differs between the routes: messages, splitting and dead peers."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import torch_ext
from tests.jobs import on_every_rank, run_fresh
from tests.placements import CUDA, CUDA_NCCL, NCCL, ROUTES, SHARED, TRIO, placed
from tests.reference import assert_same


@placed(NCCL, CUDA_NCCL)
@on_every_rank
def test_only_messages_with_tag_0_go_through_nccl(job):
    with pytest.raises(ValueError, match="cannot receive from any source"):
        dist.recv(job.full(0))
    if job.rank < 2:
        for tag in (0, 1):
            (dist.send, dist.recv)[job.rank](job.full(0), 1 - job.rank, tag=tag)
        assert [call.state for call in torch_ext.group_info().recent[-2:]] == ["delegated", "done"]


@placed(SHARED, NCCL, *CUDA)
@on_every_rank
def test_a_message_may_be_sent_before_the_route_is_chosen_and_received_after(job):
    group = dist.new_group()
    sending = dist.isend(job.full(7, 50_000), 1, group) if job.rank == 0 else None
    job.check_group(group)
    if job.rank == 1:
        dist.recv(received := job.full(0, 50_000), 0, group)
        assert_same(received, job.full(7, 50_000))
    if sending:
        sending.wait()
    dist.destroy_process_group(group)


@placed(TRIO, SHARED, NCCL)
@on_every_rank
def test_a_group_can_be_split_by_its_members_alone(job):
    ranks = [1] if job.rank == 1 else [0, 2]
    part = dist.group.WORLD.split_group(ranks, group_name=f"part {ranks}")
    assert (part.rank(), part.size()) == (ranks.index(job.rank), len(ranks))
    part.allreduce([tensor := job.full(2**job.rank)]).wait()
    assert_same(tensor, job.full(sum(2**rank for rank in ranks)))
    assert [host.ranks for host in torch_ext.group_info(part).hosts] == [tuple(ranks)]
    part.shutdown()


@placed(*ROUTES)
def test_a_dead_peer_raises_and_leaves_no_stream_stuck(placement):
    def body(job):
        job.init(timeout=600)  # Beyond the test's deadline, so only noticing the death passes.
        job.check_group()
        dist.barrier()
        if job.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        # On NCCL a call only enqueues, so the error may come from a later one.
        with pytest.raises(dist.DistBackendError, match="rank 1 died"):
            dist.all_reduce(job.full(1, 500_000))
            dist.barrier()
        torch.accelerator.synchronize()
        assert job.full(2).sum().item() == 8

    run_fresh(placement, body, casualties=[1])
