"""A call that NCCL can never finish holds up its stream, until the watchdog aborts NCCL."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests import stand_in
from tests.collectives.test_async import await_file
from tests.jobs import run_fresh
from tests.placements import NCCL
from tests.ranks import job_folder

CALLS = {
    "all_reduce": lambda job: dist.all_reduce(job.full(1)),
    "send": lambda job: dist.send(job.full(1), 1),
    "recv": lambda job: dist.recv(job.full(1), 1),
    "strided recv": lambda job: dist.recv(job.full(1)[::2], 1),
    "batch": lambda job: dist.batch_isend_irecv([dist.P2POp(dist.irecv, job.full(1), 1)])[0].wait(),
}


def run_stuck(call, fault, message, *, casualties=()):
    """Rank 0 makes a call that its peers never join. Then every rank calls `fault`."""

    def body(job):
        job.init(device_id=job.device, timeout=600)
        stuck = job_folder() / "stuck"
        if job.rank == 0:
            CALLS[call](job)
            assert not torch.accelerator.current_stream().query()
            stuck.touch()
        await_file(stuck)
        fault(job)
        if job.rank == 0:
            torch.accelerator.synchronize()
            assert stand_in.nccl_of().backend.aborted
            with pytest.raises(dist.DistBackendError, match=message):
                dist.all_reduce(job.full(1))

    run_fresh(NCCL, body, casualties=casualties, timeout=30)


@pytest.mark.parametrize("call", CALLS)
def test_a_death_releases_the_stream(call):
    def die(job):
        if job.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    run_stuck(call, die, "rank 1 died", casualties=[1])


def test_a_failure_on_another_rank_releases_the_stream():
    def time_out(job):
        if job.rank == 1:
            options = dist.BarrierOptions()
            options.timeout = timedelta(milliseconds=1)
            with pytest.raises(dist.DistBackendError, match="timeout"):
                dist.group.WORLD.barrier(options).wait()

    run_stuck("all_reduce", time_out, "timeout")


def test_an_error_in_nccl_releases_the_stream():
    def fail(job):
        stand_in.nccl_of().backend.has_error = job.rank == 2

    run_stuck("all_reduce", fail, "rank 2 had an error in NCCL")
