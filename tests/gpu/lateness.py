"""Ways to have a device fall behind its host, which is when a missing wait shows."""

import contextlib
import functools
from dataclasses import replace

import pytest
import torch

from tests import stand_in
from tests.jobs import on_every_rank
from tests.reference import assert_same

COUNT = 2**16
any_layout = pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
any_mode = pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])


def late_streams(job):
    return contextlib.nullcontext() if job.placement.cuda else stand_in.stalled()


def on_late_streams(test):
    """`on_every_rank`, with the stand-in's streams running only what the host waits for."""

    @functools.wraps(test)
    def run(job, **arguments):
        with late_streams(job):
            test(job, **arguments)
        torch.accelerator.synchronize()

    return on_every_rank(run)


def stall(job):
    """Keeps a real stream busy for far longer than the host needs to issue a collective."""
    if job.placement.cuda:
        torch.cuda._sleep(100_000_000)


@contextlib.contextmanager
def held(job):
    """Holds up the current stream: until the block ends, or a real one for about a second."""
    if job.placement.cuda:
        torch.cuda._sleep(2_000_000_000)
    with contextlib.nullcontext() if job.placement.cuda else stand_in.gate():
        yield


def synchronize(job):
    torch.accelerator.current_stream(job.device).synchronize()


def written_late(job, value, step=1):
    tensor = job.full(-1, COUNT * step)[::step]
    synchronize(job)
    stall(job)
    return tensor.fill_(value)


@contextlib.contextmanager
def litter(job):
    """Overwrites the memory that has just been freed, and checks that nothing writes it in the block."""
    tensors = [job.full(-1, count) for count in (COUNT, 2 * COUNT) for _ in range(8)]
    synchronize(job)
    yield
    torch.accelerator.synchronize()
    for tensor in tensors:
        assert_same(tensor, torch.full(tensor.shape, -1.0))


def on_other_gpu(job):
    """The same rank on the stand-in's other device."""
    return replace(job, device=torch.device(job.device.type, 1 - job.device.index))
