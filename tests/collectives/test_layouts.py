"""Any legal tensor gives the right values, and nothing outside it is written."""

import contextlib
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests import reference
from tests.collectives.forms import (
    FORMS,
    PRIMITIVES,
    Case,
    all_gather_single,
    check,
    reduce_scatter_single,
    takes_complex_as_is,
)
from tests.collectives.layouts import LAYOUTS
from tests.jobs import on_every_rank
from tests.placements import EVERYWHERE, placed
from tests.reference import DTYPES_OF, assert_same

pytestmark = placed(*EVERYWHERE)
# Small, and several chunks.
COUNTS = (6, 300_001)


@st.composite
def cases(draw):
    form = draw(st.sampled_from(list(FORMS)))
    op = draw(st.sampled_from(list(DTYPES_OF)))
    dtype = draw(st.sampled_from(DTYPES_OF[op]))
    if dtype.is_complex and op == "PRODUCT" and not takes_complex_as_is(form):
        op = "SUM"
    shape = tuple(draw(st.lists(st.sampled_from([3, 2, 1, 5, 17, 0]), max_size=4)))
    inputs = [*LAYOUTS]
    inputs += ["expanded"] * (len(shape) >= 2)
    inputs += ["neg"] * (dtype in (torch.float32, torch.float64, torch.bfloat16))
    inputs += ["conj"] * (dtype in (torch.complex64, torch.complex128) and takes_complex_as_is(form))
    by_rank = [tuple(draw(st.lists(st.sampled_from(s), min_size=1, max_size=3))) for s in (inputs, LAYOUTS)]
    root, seed = draw(st.integers(0, 4)), draw(st.integers(0, 9))
    return Case(form, shape, dtype, op, root, *by_rank, draw(st.booleans()), seed)


# Shrinking would restart the job at each step, and the cases are small already.
@settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(case=cases(), inference=st.booleans())
def test_any_shape_layout_and_dtype(job, case, inference):
    @job.run
    def _(member):
        with torch.inference_mode() if inference else contextlib.nullcontext():
            check(member, case)


@on_every_rank
def test_layouts_may_differ_by_rank_in_every_form(job):
    inputs, outputs = ("expanded", "permuted", "neg"), ("channels_last", "contiguous", "strided")
    check(job, *(Case(form, (2, 3, 4, 5), inputs=inputs, outputs=outputs, root=0) for form in FORMS))


@on_every_rank
def test_lazily_negated_and_conjugated_inputs_count_as_their_values(job):
    forms = filter(takes_complex_as_is, FORMS)
    check(job, *(Case(form, dtype=torch.complex64, inputs=("conj", "strided_conj")) for form in forms))
    check(job, *(Case(form, inputs=("strided_neg", "contiguous")) for form in PRIMITIVES))


@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
@on_every_rank
def test_lazily_negated_and_conjugated_outputs_are_written(job, async_op):
    for form in PRIMITIVES:
        case = Case(form, outputs=("neg", "strided_neg"), root=0, async_op=async_op)
        check(job, case)
        if takes_complex_as_is(form):
            check(job, replace(case, dtype=torch.complex64, outputs=("conj", "strided_conj")))


@on_every_rank
def test_parameters_and_inference_tensors_can_be_written(job):
    with torch.inference_mode():
        frozen = job.full(1, 8)
    for tensor in (frozen, job.full(1, 8).requires_grad_()):
        dist.all_reduce(tensor[::2], async_op=True).wait()
        dist.all_reduce(tensor[1::2])
        assert_same(tensor, job.full(job.size, 8))


@on_every_rank
def test_a_copy_on_write_twin_keeps_its_values(job):
    original = job.full(1)
    twin = original._lazy_clone()
    dist.all_reduce(twin)
    assert_same(twin, job.full(job.size))
    assert_same(original, job.full(1))


def rows_of_all(job, count):
    """[source, target] is what one rank has for another."""
    return reference.sample((job.size, job.size, count), torch.int32, 0)


def offsets(job, count):
    """Where a piece may lie in the whole: at the rank's own place, another's, or across two."""
    return (job.rank * count, job.next * count, count // 2 * (job.size > 1))


@on_every_rank
def test_all_gather_input_may_lie_anywhere_in_its_output(job):
    for count in COUNTS:
        pieces = rows_of_all(job, count)[0]
        for offset in offsets(job, count):
            whole = torch.zeros(job.size * count, dtype=torch.int32, device=job.device)
            all_gather_single(whole, whole[offset:][:count].copy_(pieces[job.rank]))
            assert_same(whole, pieces.flatten())


@on_every_rank
def test_reduce_scatter_output_may_lie_anywhere_in_its_input(job):
    for count in COUNTS:
        rows = rows_of_all(job, count)
        for offset in offsets(job, count):
            expected = rows[job.rank].flatten().clone()
            whole = expected.to(job.device, copy=True)
            expected[offset:][:count] = reference.reduce("SUM", list(rows[:, job.rank]))
            reduce_scatter_single(whole[offset:][:count], whole)
            assert_same(whole, expected)


@on_every_rank
def test_all_to_all_may_work_in_place(job):
    for count in COUNTS:
        rows = rows_of_all(job, count)
        whole = rows[job.rank].to(job.device, copy=True)
        dist.all_to_all_single(whole, whole)
        assert_same(whole, rows[:, job.rank])
        pieces = list(whole.copy_(rows[job.rank]))
        dist.all_to_all(pieces[::-1], pieces)
        assert_same(whole.flip(0), rows[:, job.rank])


@on_every_rank
def test_the_root_may_use_any_tensor_of_its_list_as_its_own(job):
    for count in COUNTS:
        pieces = rows_of_all(job, count)[0]
        for place in (0, -1):
            whole = pieces.to(job.device, copy=True)
            own, listed = whole[place], list(whole) if job.rank == 0 else None
            dist.scatter(own, listed, src=0)
            assert_same(own, pieces[job.rank])
            dist.gather(own, listed, dst=0)
            assert_same(whole if listed else own, pieces if listed else pieces[job.rank])
