"""Ways to have a device fall behind its host, which is when a missing wait shows."""

import contextlib
import functools

import pytest
import torch

from tests import stand_in
from tests.jobs import on_every_rank

COUNT = 2**16
any_layout = pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])


def on_late_streams(test):
    """`on_every_rank`, with the stand-in's streams running only what the host waits for."""

    @functools.wraps(test)
    def run(job, **arguments):
        with contextlib.nullcontext() if job.placement.cuda else stand_in.stalled():
            test(job, **arguments)
        torch.accelerator.synchronize()

    return on_every_rank(run)


def stall(job):
    """Keeps a real stream busy for far longer than the host needs to issue a collective."""
    if job.placement.cuda:
        torch.cuda._sleep(100_000_000)


def written_late(job, value, step=1):
    tensor = job.full(-1, COUNT * step)[::step]
    torch.accelerator.current_stream().synchronize()
    stall(job)
    return tensor.fill_(value)
