"""Every form, op and dtype, against plain torch."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

from tests import reference
from tests.collectives.forms import (
    FORMS,
    MOVES,
    REDUCTIONS,
    ROOTED,
    Case,
    all_gather_single,
    check,
    reduce_op,
    reduce_scatter_single,
    takes_complex_as_is,
)
from tests.jobs import on_every_rank
from tests.placements import EVERYWHERE, placed
from tests.reference import DTYPES_OF, assert_same

pytestmark = placed(*EVERYWHERE)


@pytest.mark.parametrize("form", FORMS)
@on_every_rank
def test_form_gives_the_reference_values(job, form):
    for seed, shape in enumerate([(5, 7), (), (1,), (0,), (3, 0), (1, 2, 1)]):
        check(job, Case(form, shape, seed=seed), Case(form, shape, seed=seed + 1, async_op=True))


@on_every_rank
def test_any_rank_can_be_the_root(job):
    check(job, *(Case(form, root=root) for form in ROOTED for root in range(job.size)))


@pytest.mark.parametrize("op", DTYPES_OF)
@on_every_rank
def test_op_works_on_every_dtype_where_it_has_a_meaning(job, op):
    others = [form for form in REDUCTIONS if form != "all_reduce"]
    for index, dtype in enumerate(DTYPES_OF[op]):
        for form in ("all_reduce", others[index % len(others)]):
            refused_by_torch = dtype.is_complex and op == "PRODUCT" and not takes_complex_as_is(form)
            check(job, Case("reduce" if refused_by_torch else form, (3, 47), dtype, op, root=index))


@on_every_rank
def test_every_dtype_can_be_moved(job):
    forms = list(MOVES)
    for index, dtype in enumerate(reference.DTYPES):
        check(job, *(Case(form, dtype=dtype) for form in forms[index % 4 :: 4]))


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
@on_every_rank
def test_moving_keeps_every_bit_even_of_dtypes_without_arithmetic(job, step):
    opaque = (torch.bits8, torch.bits16, torch.float4_e2m1fn_x2, torch.uint4)
    for dtype in (*opaque, *reference.FLOATS):
        pieces = [reference.sample((512, dtype.itemsize), torch.uint8, rank) for rank in range(job.size)]
        output = torch.zeros(job.size * 512, dtype.itemsize, dtype=torch.uint8, device=job.device)
        own = pieces[job.rank].to(job.device)
        all_gather_single(output.view(dtype)[::step], own.view(dtype)[::step])
        assert_same(output[::step], torch.cat(pieces)[::step])


@pytest.mark.parametrize("op", ["MIN", "MAX"])
@on_every_rank
def test_min_and_max_keep_nan_from_any_rank(job, op):
    for dtype in reference.FLOATS:
        tensors = [reference.sample((131,), dtype, rank).double().clone() for rank in range(job.size)]
        for rank, tensor in enumerate(tensors):
            tensor[rank :: job.size + 1] = torch.nan
        tensors = [tensor.to(dtype) for tensor in tensors]
        own = tensors[job.rank].to(job.device, copy=True)
        dist.all_reduce(own, getattr(dist.ReduceOp, op))
        assert_same(own, reference.reduce(op, tensors))


@pytest.mark.parametrize("op", ["SUM", "AVG", "PREMUL_SUM"])
@on_every_rank
def test_an_infinite_real_part_leaves_the_imaginary_part_alone(job, op):
    parts = torch.tensor([[torch.inf, 1.0]] * job.size)
    whole = torch.view_as_complex(parts).to(job.device)
    reduce_scatter_single(own := whole.new_zeros(1), whole, reduce_op(op, job.rank))
    assert_same(torch.view_as_real(own)[0], reference.reduce(op, list(parts)))


@on_every_rank
def test_every_spelling_of_an_op_is_the_same_op(job):
    wrapped = dist.ReduceOp(dist.ReduceOp.MAX)
    spellings = [dist.ReduceOp.MAX, wrapped, pickle.loads(pickle.dumps(wrapped)), copy.deepcopy(wrapped)]
    for turn in range(len(spellings)):
        tensor = job.full(job.rank)
        dist.all_reduce(tensor, spellings[(turn + job.rank) % len(spellings)])
        assert_same(tensor, job.full(job.size - 1))


@on_every_rank
def test_premul_sum_takes_its_factor_from_a_tensor_or_a_copied_op(job):
    from_tensor = dist._make_nccl_premul_sum(job.full(0.25, 1))
    for op in (from_tensor, copy.deepcopy(dist._make_nccl_premul_sum(0.25))):
        output = job.full(0)
        reduce_scatter_single(output, job.full(8, 4 * job.size), op)
        assert_same(output, job.full(2 * job.size))


@on_every_rank
def test_reductions_have_the_same_bits_on_all_ranks_and_in_every_run(job):
    for dtype in (torch.float32, torch.bfloat16):
        for count in (1000, 600_001):
            values = torch.randn(count, generator=torch.Generator().manual_seed(job.rank)).to(dtype)
            first, second = (values.to(job.device, copy=True) for _ in range(2))
            dist.all_reduce(first)
            dist.all_reduce(second, async_op=True).wait()
            dist.broadcast(second, job.size - 1)
            assert_same(first, second)


@on_every_rank
def test_a_coalesced_call_may_mix_dtypes(job):
    dtypes = (torch.bfloat16, torch.int64, torch.uint8, torch.float64)
    tensors = [job.full(job.rank + 1, 5).to(dtype) for dtype in dtypes]
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        assert_same(tensor, job.full(sum(range(job.size + 1)), 5).to(dtype))


@on_every_rank
def test_a_coalescing_block_on_a_device_ends_with_one_work(job):
    tensors = [job.full(job.rank + index) for index in range(3)]
    with dist._coalescing_manager(device=job.device, async_ops=True) as manager:
        for tensor in tensors:
            dist.broadcast(tensor, 0, async_op=True)
    manager.wait()
    assert_same(torch.stack(tensors), torch.stack([job.full(index) for index in range(3)]))


@on_every_rank
def test_no_rank_passes_a_barrier_before_all_have_reached_it(job, tmp_path):
    for turn in range(10):
        (tmp_path / f"{turn}-{job.rank}").touch()
        dist.barrier(async_op=True).wait() if turn % 2 else dist.barrier()
        assert len(list(tmp_path.glob(f"{turn}-*"))) == job.size
