"""What the nccl route adds to NCCL's traffic, memory and waits."""

import pytest
import torch
import torch.distributed as dist

from tests import stand_in
from tests.collectives.forms import Case, check, reduce_scatter_single
from tests.gpu.lateness import held
from tests.jobs import on_every_rank
from tests.placements import CUDA_NCCL, NCCL, placed
from tests.reference import assert_same


def cost_of(job, case):
    """The bytes that this rank sends, and the peers that it needs a connection to."""
    nccl = stand_in.nccl_of().backend
    nccl.bytes_sent = nccl.peers_addressed = 0
    check(job, case)
    return nccl.bytes_sent, nccl.peers_addressed


@placed(NCCL)
@pytest.mark.parametrize("form", ["all_reduce", "reduce", "reduce_scatter_tensor"])
@on_every_rank
def test_the_max_of_floats_costs_what_their_sum_does(job, form):
    for dtype in (torch.float32, torch.float64):
        assert cost_of(job, Case(form, (30,), dtype, "MAX")) == cost_of(job, Case(form, (30,), dtype))


@placed(NCCL)
@pytest.mark.parametrize(("dtype", "op"), [(torch.bfloat16, "MIN"), (torch.int16, "BOR")])
@on_every_rank
def test_what_nccl_cannot_reduce_has_the_traffic_of_a_sum(job, dtype, op):
    shape = (job.size * 2**16,)
    traffic, _ = cost_of(job, Case("all_reduce", shape, dtype, op))
    assert traffic == cost_of(job, Case("all_reduce", shape, torch.float16))[0]


@placed(NCCL)
@pytest.mark.parametrize("form", ["gather", "scatter"])
@on_every_rank
def test_gather_and_scatter_connect_only_to_the_root(job, form):
    assert cost_of(job, Case(form, root=0))[1] == (job.size - 1 if job.rank == 0 else 1)


@placed(NCCL, CUDA_NCCL)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@on_every_rank
def test_min_and_max_keep_nan_and_the_order_of_all_floats(job, dtype):
    limits = torch.finfo(dtype)
    positive = [
        0,
        limits.smallest_normal / 4,
        limits.tiny,
        1,
        1 + limits.eps,
        limits.max,
        torch.inf,
        torch.nan,
    ]
    values = torch.tensor(positive, dtype=dtype)
    values = torch.cat([values, -values])
    pairs = torch.cartesian_prod(values, values).T
    for op, combine in [(dist.ReduceOp.MIN, torch.minimum), (dist.ReduceOp.MAX, torch.maximum)]:
        dist.all_reduce(tensor := pairs[min(job.rank, 1)].contiguous().to(job.device), op)
        torch.testing.assert_close(tensor.cpu(), combine(*pairs), rtol=0, atol=0, equal_nan=True)


@placed(NCCL, CUDA_NCCL)
@on_every_rank
def test_memory_serves_again_after_a_wait_although_the_device_lags(job):
    def address_of_a_call():
        dist.all_reduce(tensor := job.full(1, 2**20), async_op=True).wait()
        return tensor.data_ptr()

    address_of_a_call()
    torch.accelerator.synchronize()
    with held(job):
        addresses = {address_of_a_call() for _ in range(4)}
    assert len(addresses) == 1


@placed(NCCL, CUDA_NCCL)
@on_every_rank
def test_a_factor_in_a_tensor_is_read_by_the_device_as_it_was_at_the_call(job):
    def scaled_sum():
        op = dist._make_nccl_premul_sum(factor.fill_(job.rank + 1))
        work = reduce_scatter_single(own, job.full(1, 4 * job.size), op=op, async_op=True)
        factor.fill_(-1)
        return work

    own, factor = job.full(0), job.full(0, 1)
    scaled_sum().wait()
    own.zero_()
    with held(job):
        work = scaled_sum()
        assert not work.is_completed()
    work.wait()
    assert_same(own, job.full(sum(range(job.size + 1))))
