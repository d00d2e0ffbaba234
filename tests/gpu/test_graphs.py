"""CUDA graphs."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from tests.collectives.forms import reduce_scatter_single
from tests.gpu.lateness import any_layout, any_mode
from tests.jobs import on_every_rank
from tests.placements import CUDA_NCCL, CUDA_SHARED, CUDA_STAGED, NCCL, SHARED, STAGED, placed
from tests.reference import assert_same
from tests.stand_in import capturing


@placed(CUDA_NCCL)
@any_layout
@any_mode
@on_every_rank
def test_a_graph_replays_collectives_on_nccl(job, async_op, step):
    whole, own = job.full(0, 4 * job.size * step)[::step], job.full(0)
    factor = job.full(1, 1)

    def collectives():
        work = dist.all_reduce(whole, async_op=async_op)
        if async_op:
            work.wait()
        reduce_scatter_single(own, whole, op=dist._make_nccl_premul_sum(factor))

    collectives()
    dist.barrier()
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread queries events, which the default mode forbids during a capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        collectives()
    for value in (1, 2):
        whole.fill_(value)
        factor.fill_(value)
        graph.replay()
        assert_same(own, job.full((value * job.size) ** 2))
    graph.reset()  # NCCL cannot shut down while a graph holds it.


@placed(CUDA_SHARED, CUDA_STAGED)
@on_every_rank
def test_a_graph_is_refused_where_the_host_takes_part(job):
    tensor = job.full(0)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        tensor += 1
        with pytest.raises(dist.DistBackendError, match="cannot be captured in a CUDA graph"):
            dist.all_reduce(tensor)
    job.check_group()


@placed(SHARED, STAGED)
@on_every_rank
def test_capture_is_refused_where_the_host_takes_part(job):
    for call in (dist.all_reduce, lambda tensor: dist.isend(tensor, job.next)):
        with capturing(), pytest.raises(dist.DistBackendError, match="cannot be captured in a CUDA graph"):
            call(job.full(0))
    job.check_group()


@placed(NCCL)
@on_every_rank
def test_nccl_may_be_captured_once_the_route_is_chosen(job):
    group = dist.new_group()
    with capturing(), pytest.raises(dist.DistBackendError, match="one collective before it begins"):
        job.check_group(group)
    job.check_group(group)
    with capturing():
        job.check_group(group)
        with pytest.raises(dist.DistBackendError, match="Wait for one such message before the capture"):
            dist.isend(job.full(0), job.next, group)
    for context in (contextlib.nullcontext, capturing):
        with context():
            works = [dist.isend(job.full(0), job.next, group), dist.irecv(job.full(0), job.previous, group)]
            for work in works:
                work.wait()
    job.check_group(group)
    dist.destroy_process_group(group)
