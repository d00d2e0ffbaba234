"""Calls of rank 0 that rank 1 never joins, on NCCL."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist

from tests.jobs import new_group


def _batch(call, tensor, peer, group):
    return dist.batch_isend_irecv([dist.P2POp(call, tensor, peer, group)])[0]


LARGE = 2**23  # More than NCCL buffers for a peer, so that a send needs its recv.
CALLS = {
    "all_reduce": lambda job, group: dist.all_reduce(job.full(1), group=group, async_op=True),
    "isend": lambda job, group: dist.isend(job.full(1, LARGE if job.placement.cuda else 4), 1, group),
    "irecv": lambda job, group: dist.irecv(job.full(1), 1, group),
    "strided irecv": lambda job, group: dist.irecv(job.full(1, 8)[::2], 1, group),
    "batch": lambda job, group: _batch(dist.irecv, job.full(1), 1, group),
}


def warm_up(job, group):
    """Has each call succeed, since NCCL holds the host in a first one while it connects and loads kernels."""
    job.check_group(group)
    if job.rank == 0:
        for name in ("isend", "irecv", "strided irecv", "batch"):
            CALLS[name](job, group).wait()
    elif job.rank == 1:
        dist.recv(job.full(1, LARGE if job.placement.cuda else 4), 0, group)
        for _ in range(2):
            dist.send(job.full(1), 0, group)
        _batch(dist.isend, job.full(1), 0, group).wait()
    torch.accelerator.synchronize()
    dist.barrier()


@contextlib.contextmanager
def connected_group(job, **variables):
    with mock.patch.dict(os.environ, variables), new_group() as group:
        warm_up(job, group)
        yield group
        dist.barrier()
