"""Sizes at which the algorithm or the number of chunks changes, and the memory that large ones take."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.collectives.forms import PRIMITIVES, Case, all_gather_single, check, reduce_scatter_single
from tests.jobs import on_every_rank, run_fresh
from tests.placements import CROWD, EVERYWHERE, HOSTS, PAIR, THREADED, TRIO, TWO_HOSTS, placed

KIB, MIB = 2**10, 2**20


def boundaries(placement):
    """In bytes. They follow from csrc/cpu/tuning.h and csrc/net."""
    ranks, hosts = placement.size, len(set(placement.hosts))
    if hosts > 1:
        return {256 * KIB // hosts, 256 * KIB, 512 * KIB // ranks // 64 * 64, 512 * KIB, MIB}
    if placement.route:
        return {256 * KIB // ranks, 256 * KIB, MIB}
    chunk, direct_limit = (256 * KIB, 128 * KIB) if placement.cores == ranks else (MIB, 256 * KIB)
    piece = min(chunk // min(max(ranks - 1, 1), 4), MIB // ranks) // 64 * 64
    return {direct_limit // ranks, 256 * KIB, MIB, piece, piece * ranks}


@placed(*EVERYWHERE, THREADED)
@pytest.mark.parametrize("form", PRIMITIVES)
@on_every_rank
def test_sizes_around_every_boundary(job, form):
    counts = sorted({limit // 4 + extra for limit in boundaries(job.placement) for extra in (-1, 0, 1)})
    check(job, *(Case(form, (count,), torch.int32, root=turn) for turn, count in enumerate(counts)))


@placed(TRIO, *HOSTS)
@pytest.mark.parametrize("form", PRIMITIVES)
@on_every_rank
def test_more_chunks_than_the_pipeline_holds(job, form):
    check(job, Case(form, (4 * MIB // 4 + 5,), op="AVG", root=2))


@placed(PAIR, THREADED)
@on_every_rank
def test_outputs_so_large_that_they_bypass_the_cache(job):
    check(job, *(Case(form, (16 * MIB + 37,), torch.uint8) for form in PRIMITIVES))


@placed(PAIR)
def test_more_elements_than_fit_an_int32(placement):
    count = 2**31 + 4099

    def body(job):
        job.init(timeout=100)
        tensor = torch.full((count,), 1 + job.rank, dtype=torch.uint8)
        tensor[-2:] = 10 + job.rank
        dist.all_reduce(tensor)
        assert [int(end) for end in tensor[:-2].aminmax()] == [3, 3]
        assert tensor[-2:].tolist() == [21, 21]

    run_fresh(placement, body)


def peak_memory():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * KIB


def shared_bytes():
    spans = re.findall(r"^(\w+)-(\w+) .*memfd:myext", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return sum(int(end, 16) - int(begin, 16) for begin, end in spans)


@placed(PAIR, CROWD, TWO_HOSTS)
def test_memory_does_not_grow_with_a_contiguous_tensor(placement):
    def body(job):
        job.init()
        job.check_group()
        whole = torch.ones(job.size, 60 * MIB // job.size // 4)
        other, own = torch.ones_like(whole), whole[job.rank]
        before = peak_memory()
        dist.all_reduce(whole)
        dist.reduce(whole, 1)
        dist.broadcast(whole, 1)
        all_gather_single(whole.flatten(), own)
        dist.all_gather(list(other), own)
        reduce_scatter_single(own, whole.flatten())
        dist.all_to_all_single(other, whole)
        for work in (dist.isend(whole, job.next), dist.irecv(other, job.previous)):
            work.wait()
        assert peak_memory() - before < whole.nbytes * 2 // 3
        assert 0 < shared_bytes() <= 4 * MIB * placement.hosts.count(placement.hosts[job.rank])

    run_fresh(placement, body)
