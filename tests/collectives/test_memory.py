"""Tensors whose memory is laid out oddly, or changes under a call."""

import contextlib
import itertools
import random

import pytest
import torch
import torch.distributed as dist

from tests.collectives.test_async import await_file
from tests.jobs import on_every_rank
from tests.placements import PAIR, SINGLE, TWO_HOSTS, placed


@placed(SINGLE)
@on_every_rank
def test_an_output_is_refused_exactly_if_its_elements_overlap(job):
    draw, verdicts = random.Random(0), set()
    views = [torch.ones(8).unfold(0, 4, step) for step in (2, 4)]
    for dimensions in [2, 3, 4] * 400:
        sizes, strides = (
            draw.choices(range(5), [1, 3, 8, 8, 3], k=dimensions),
            draw.choices(range(14), k=dimensions),
        )
        views.append(torch.ones(250).as_strided(sizes, strides))
    for view in views:
        offsets = {
            sum(steps)
            for steps in itertools.product(
                *(
                    [index * stride for index in range(size)]
                    for size, stride in zip(view.shape, view.stride(), strict=True)
                )
            )
        }
        overlaps = len(offsets) < view.numel()
        verdicts.add(overlaps)
        with pytest.raises(ValueError, match="share memory") if overlaps else contextlib.nullcontext():
            dist.all_reduce(view)
    assert verdicts == {False, True}


@placed(PAIR, TWO_HOSTS)
@on_every_rank
def test_an_input_may_overlap_itself(job):
    windows = torch.arange(8.0).unfold(0, 4, 2)
    gathered = [torch.empty(3, 4) for _ in range(job.size)]
    dist.all_gather(gathered, windows)
    assert all(torch.equal(piece, windows) for piece in gathered)


RESIZES = {
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "grown": lambda tensor: tensor.detach().resize_(2**22),
}


@placed(PAIR, TWO_HOSTS)
@pytest.mark.parametrize("resize", RESIZES)
@on_every_rank
def test_a_storage_cannot_be_resized_while_a_call_uses_it(job, resize, tmp_path):
    count = 2**18
    reduced, sent, received, own = (job.full(1, count) for _ in range(4))
    pieces = [job.full(0, count) for _ in range(job.size)]
    if job.rank != 0:
        await_file(tmp_path / "tried")
    works = [
        dist.all_reduce(reduced, async_op=True),
        dist.all_reduce(reduced[::2], async_op=True),
        dist.all_gather(pieces, own, async_op=True),
        dist.isend(sent, job.next),
        dist.irecv(received.zero_(), job.previous),
    ]
    for tensor in (reduced, sent, received, own, *pieces) if job.rank == 0 else ():
        with pytest.raises(RuntimeError, match="not resizable"):
            RESIZES[resize](tensor)
    (tmp_path / "tried").touch()
    for work in works:
        work.wait()
    assert reduced[:2].tolist() == [job.size**2, job.size]
    assert torch.cat([received, *pieces]).eq(1).all()
    for tensor in (reduced, sent, received, own, *pieces):
        RESIZES[resize](tensor)


@placed(PAIR)
@on_every_rank
def test_a_callback_may_free_the_storage_and_a_fixed_storage_stays_fixed(job):
    tensor, fixed = job.full(1), torch.frombuffer(bytearray(16), dtype=torch.float32)
    dist.all_reduce(tensor, async_op=True).get_future().then(lambda _: RESIZES["freed"](tensor)).wait()
    dist.all_reduce(fixed, async_op=True).wait()
    assert tensor.untyped_storage().nbytes() == 0
    assert not fixed.untyped_storage().resizable()


@placed(PAIR)
@pytest.mark.parametrize(
    "dtype", [torch.float4_e2m1fn_x2, torch.bits16, torch.uint4, torch.float8_e8m0fnu], ids=str
)
@on_every_rank
def test_strided_tensors_of_any_dtype_move_with_deterministic_algorithms(job, dtype):
    plain = torch.uint8 if dtype.itemsize == 1 else torch.int16
    broadcast, received = (torch.full((8,), job.rank + 1, dtype=plain) for _ in range(2))
    torch.use_deterministic_algorithms(True)
    try:
        dist.broadcast(broadcast.view(dtype)[::2], 0)
        sending = dist.isend(broadcast.view(dtype)[1::2], job.next)
        dist.recv(received.view(dtype)[::2], job.previous)
        sending.wait()
    finally:
        torch.use_deterministic_algorithms(False)
    assert broadcast.tolist() == [1, job.rank + 1] * 4
    assert received.tolist() == [job.previous + 1, job.rank + 1] * 4
