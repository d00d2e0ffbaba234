"""A call that NCCL can never finish holds up its stream, until the watchdog aborts NCCL."""

import os
import signal
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests import stand_in
from tests.collectives.test_async import await_file
from tests.gpu.lone_calls import CALLS, warm_up
from tests.jobs import run_fresh
from tests.placements import CUDA_NCCL, NCCL, placed
from tests.ranks import job_folder
from torch_ext._backend import creator

on_any_nccl = placed(NCCL, CUDA_NCCL)


def kill_self(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def run_stuck(placement, fault, message, *, bound=False, casualties=()):
    """Rank 0 makes calls that its peers never join, each in its own group. Then every rank calls `fault`."""

    def body(job):
        job.init(device_id=job.device if bound else None, timeout=600)
        groups = {call: dist.new_group(timeout=timedelta(seconds=600)) for call in CALLS}
        for group in groups.values():
            warm_up(job, group)
        stuck = job_folder() / "stuck"
        if job.rank == 0:
            for call in CALLS:
                with (stream := torch.Stream(job.device)):
                    CALLS[call](job, groups[call]).wait()
                assert not stream.query()
            stuck.touch()
        await_file(stuck)
        fault(job, groups.values())
        if job.rank == 0:
            torch.accelerator.synchronize()
            for group in groups.values():
                with pytest.raises(dist.DistBackendError, match=message):
                    dist.all_reduce(job.full(1), group=group)
            assert job.full(2).sum().item() == 8

    run_fresh(placement, body, casualties=casualties)


@on_any_nccl
@pytest.mark.parametrize("bound", [False, True], ids=["unbound", "device_id"])
def test_a_death_releases_the_streams(placement, bound):
    def die(job, groups):
        if job.rank == 1:
            kill_self()

    run_stuck(placement, die, "rank 1 died", bound=bound, casualties=[1])


@on_any_nccl
def test_a_failure_on_another_rank_releases_the_streams(placement):
    def abort(job, groups):
        for group in groups if job.rank == 1 else ():
            group.abort()

    run_stuck(placement, abort, "rank 1 called abort")


def test_an_error_in_nccl_on_another_rank_releases_the_streams():
    def fail(job, groups):
        for group in groups if job.rank == 2 else ():
            stand_in.nccl_of(group).backend.fail()

    run_stuck(NCCL, fail, "rank 2 had an error in NCCL")


@placed(NCCL, replace(NCCL, name="stand-in-nccl-aba", hosts="aba"), CUDA_NCCL)
@pytest.mark.parametrize("first", ["all_reduce", "irecv"])
def test_a_death_while_nccl_connects_raises(placement, first):
    def body(job):
        job.init(timeout=600)
        if job.rank == 1:
            creator.DeviceApi.create_nccl = kill_self
            dist.all_reduce(job.full(1)) if first == "all_reduce" else dist.send(job.full(1), 0)
        elif job.rank == 0 or first == "all_reduce":
            with pytest.raises(dist.DistBackendError, match=r"rank 1 (on host b )?died"):
                CALLS[first](job, None).wait()
        torch.accelerator.synchronize()

    run_fresh(placement, body, casualties=[1])


@on_any_nccl
@pytest.mark.parametrize("rank_1_dies", [False, True], ids=["healthy", "death"])
def test_a_live_graph_does_not_hold_up_destroy(placement, rank_1_dies):
    def body(job):
        job.init(timeout=600)
        dist.all_reduce(tensor := job.full(1))
        if placement.cuda:
            graph = torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(graph, capture_error_mode="thread_local")
        else:
            stand_in.nccl_of().backend.is_held, capture = True, stand_in.capturing()
        with capture:
            dist.all_reduce(tensor)
        dist.barrier()
        if rank_1_dies and job.rank == 1:
            kill_self()
        if rank_1_dies:
            with pytest.raises(dist.DistBackendError, match=r"rank 1 .*died"):
                dist.barrier()
        dist.destroy_process_group()
        return job.full(2).sum().item()

    assert run_fresh(placement, body, casualties=[1] * rank_1_dies)[0] == 8


def test_peers_learn_of_a_destroy_in_which_nccl_waits_for_them():
    def body(job):
        job.init(timeout=600)
        warm_up(job, None)
        learnt = job_folder() / "learnt"
        if job.rank == 1:
            stand_in.nccl_of().backend.is_held = True
            dist.destroy_process_group()
            return learnt.exists()
        with pytest.raises(dist.DistBackendError, match=r"rank 1 .*destroy"):
            dist.all_reduce(job.full(1), async_op=True).wait(timedelta(seconds=600))
        learnt.touch()

    assert run_fresh(NCCL, body)[1]
