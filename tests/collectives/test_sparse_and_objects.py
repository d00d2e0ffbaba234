"""Sparse all_reduce, and the collectives on Python objects."""

import pytest
import torch
import torch.distributed as dist

from tests import reference
from tests.collectives.forms import reduce_op
from tests.jobs import on_every_rank
from tests.placements import EVERYWHERE, placed

pytestmark = placed(*EVERYWHERE)


def sparse_of(rank, dtype, dense_shape):
    """Uncoalesced, with indices that other ranks have too. Rank 1 has no entries."""
    generator = torch.Generator().manual_seed(rank)
    count = 0 if rank == 1 else 9 + rank
    indices = torch.randint(3, (2, count), generator=generator)
    values = torch.randint(4, (count, *dense_shape), generator=generator).to(dtype)
    return torch.sparse_coo_tensor(indices, values, (4, 3, *dense_shape), check_invariants=True)


@pytest.mark.parametrize("op", ["SUM", "AVG", "PREMUL_SUM"])
@on_every_rank
def test_sparse_all_reduce_equals_the_dense_one(job, op):
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.float16] + [torch.int64] * (op == "SUM")
    for dtype in dtypes:
        for dense_shape in ((), (2, 5)):
            tensors = [sparse_of(rank, dtype, dense_shape) for rank in range(job.size)]
            expected = reference.reduce(op, [tensor.to_dense() for tensor in tensors])
            own = tensors[job.rank].to(job.device)
            work = dist.all_reduce(own, reduce_op(op, job.rank), async_op=bool(dense_shape))
            for result in (*(work.get_future().wait() if work else ()), own):
                reference.assert_same(result.to_dense(), expected)


@on_every_rank
def test_sparse_sums_work_on_every_dtype(job):
    indices = torch.tensor([[0, 2]])
    for dtype in reference.DTYPES:
        values = [reference.sample((2,), dtype, rank) for rank in range(job.size)]
        tensor = torch.sparse_coo_tensor(
            indices.to(job.device), values[job.rank].to(job.device, copy=True), check_invariants=True
        )
        dist.group.WORLD.allreduce([tensor]).wait()
        reference.assert_same(tensor._indices(), indices)
        reference.assert_same(
            tensor._values(), reference.reduce("SUM", values), job.size * (dtype.itemsize > 2)
        )


@on_every_rank
def test_sparse_all_reduce_of_nothing_is_empty(job):
    tensor = sparse_of(1, torch.float32, (2,)).to(job.device)
    dist.all_reduce(tensor)
    assert (tensor._nnz(), tensor.shape) == (0, (4, 3, 2))


@on_every_rank
def test_sparse_all_reduce_leaves_the_tensors_that_its_input_was_made_of(job):
    indices, values = torch.tensor([[0, 2]], device=job.device), job.full(1, 2)
    tensor = torch.sparse_coo_tensor(indices, values, (3,), check_invariants=True)
    dist.all_reduce(tensor)
    assert tensor.to_dense().tolist() == [job.size, 0, job.size]
    assert (indices.tolist(), values.tolist()) == ([[0, 2]], [1, 1])


def object_of(rank):
    return {"rank": rank, "text": "x" * (rank * 20_000), "nothing": None}


@on_every_rank
def test_objects_are_gathered_broadcast_and_scattered(job):
    everyone, root = [object_of(rank) for rank in range(job.size)], job.size - 1
    is_root = job.rank == root
    dist.all_gather_object(gathered := [None] * job.size, everyone[job.rank])
    assert gathered == everyone
    dist.gather_object(everyone[job.rank], gathered := [None] * job.size if is_root else None, dst=root)
    assert gathered == (everyone if is_root else None)
    dist.broadcast_object_list(copies := list(everyone) if is_root else [None] * job.size, src=root)
    assert copies == everyone
    dist.scatter_object_list(own := [None], everyone if is_root else None, src=root)
    assert own == [everyone[job.rank]]


@on_every_rank
def test_objects_are_sent_and_received(job):
    if job.rank != 0:
        assert dist.recv_object_list(received := [None, None], src=job.previous) == job.previous
        assert received == [object_of(job.previous), "last"]
    if job.next != 0:
        dist.send_object_list([object_of(job.rank), "last"], dst=job.next)
    job.check_group()
