"""Who counts as lost, and who may drop whom."""

import errno
import os
import signal
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import torch_ext
from tests.faults.jobs import await_marks, error_of, gather_pids, mark, on_one_host_and_two, stop
from tests.ranks import RankExit, init_group, job_folder, run_placed
from tests.survival.tools import check_members, interrupt, kill_self, lose
from torch_ext._backend.liveness import lifeline

SHORT = timedelta(seconds=0.5)


def meet(rank, name="met"):
    """Without the group, so that no rank is still inside a collective."""
    mark(f"{name}-{rank}")
    await_marks(*(f"{name}-{other}" for other in range(dist.get_world_size())))


@on_one_host_and_two
@pytest.mark.parametrize("way", ["exit", "destroy", "abort"])
def test_a_rank_that_leaves_is_lost_and_not_waited_for(way, placement):
    def body(rank):
        dist.barrier()
        assert torch_ext.group_info().lost_ranks == ()
        meet(rank)
        if rank == 2:
            if way == "exit":
                raise RankExit
            return dist.destroy_process_group() if way == "destroy" else dist.group.WORLD.abort()
        error_of(dist.barrier)
        info = torch_ext.group_info()
        assert (info.lost_ranks, info.failed_ranks) == ((2,), ())
        assert torch_ext.shrink() == [0, 1]
        assert torch_ext.group_info().lost_ranks == ()

    run_placed(body, placement, casualties=[2] * (way == "exit"))


@on_one_host_and_two
def test_nobody_is_lost_after_a_mismatch_even_once_a_rank_has_died(placement):
    def body(rank):
        assert "disagree" in error_of(dist.all_reduce, torch.ones(1 + rank))
        meet(rank)
        if rank == 0:
            kill_self()
        while rank == 1 and not torch_ext.group_info().failed_ranks:
            time.sleep(0.01)
        assert torch_ext.group_info().lost_ranks == ()

    run_placed(body, placement, casualties=[0])


@pytest.mark.parametrize(("placement", "stopped"), [("aabb", (2,)), ("aabb", (2, 3))], ids=str)
def test_stopped_ranks_are_lost_at_the_timeout(placement, stopped):
    def body(rank):
        pids = gather_pids()
        meet(rank)
        if rank == 0:
            for victim in stopped:
                stop(pids[victim])
            mark("stopped")
        if rank >= 2:
            return
        await_marks("stopped")
        dist.group.WORLD.set_timeout(SHORT)
        error_of(dist.barrier)
        info = torch_ext.group_info()
        assert (info.lost_ranks, info.failed_ranks) == (stopped, ())

    run_placed(body, placement, casualties=stopped)


def test_an_early_caller_cannot_drop_the_busy_ranks():
    def body(rank):
        if rank == 0:
            message = error_of(torch_ext.shrink, timeout=SHORT)
            assert "only rank 0 would go on, without ranks 1, 2, which may be alive" in message
            mark("refused")
        await_marks("refused")
        assert torch_ext.shrink() == [0, 1, 2]
        if rank == 0:
            assert torch_ext.shrink(min_ranks=1, timeout=SHORT) == [0]

    run_placed(body, "aaa")


@pytest.mark.parametrize(("placement", "late"), [("aa", [0]), ("abb", [0]), ("aab", [0, 1])], ids=str)
def test_a_rank_that_its_peers_gave_up_on_does_not_go_on_once_they_have_left(placement, late):
    def body(rank):
        pids = gather_pids()
        dist.group.WORLD.set_timeout(SHORT)
        meet(rank)
        if rank in late:
            await_marks("left")
            error_of(lambda: [dist.barrier() for _ in range(2)])  # The others did enter the first.
            assert rank in torch_ext.group_info().lost_ranks
            assert "the others have given up on" in error_of(torch_ext.shrink, timeout=60 * SHORT)
            return
        for victim in late:
            stop(pids[victim])
        error_of(dist.barrier)
        dist.destroy_process_group()
        mark(f"gone-{rank}")
        await_marks(*(f"gone-{other}" for other in range(len(late), len(placement))))
        for victim in late:
            os.kill(pids[victim], signal.SIGCONT)
        mark("left")

    run_placed(body, placement)


@pytest.mark.parametrize("placement", ["aa", "ab"])
def test_a_slow_rank_rejoins_once_but_not_twice_in_a_row(placement):
    def body(rank):
        for turn in range(2):
            dist.group.WORLD.set_timeout(SHORT / 5)
            if rank == 0:
                error_of(dist.barrier)
            while not torch_ext.group_info().error:
                time.sleep(0.01)
            assert torch_ext.group_info().lost_ranks == (1,)
            dist.group.WORLD.set_timeout(60 * SHORT)
            if rank == turn == 1:
                assert "twice in a row" in error_of(torch_ext.shrink)
            else:
                assert torch_ext.shrink() == [0, 1][: 2 - turn]

    run_placed(body, placement)


@pytest.mark.between_hosts
def test_a_firewall_that_refuses_the_lifelines_costs_no_rank_its_place():
    def body(rank):
        socket.socket.connect_ex = lambda *_: errno.ECONNREFUSED  # The engines connect from C++.
        init_group(rank, 3, timeout=600)
        time.sleep(0.2 * rank)
        assert torch_ext.shrink() == [0, 1, 2]
        lose([2], rank)
        assert torch_ext.shrink() == [0, 1]

    run_placed(body, "abc", backend=None, casualties=[2])


def test_a_relative_file_store_serves_after_a_change_of_folder():
    def body(rank):
        os.chdir(job_folder())
        dist.init_process_group("myext", store=dist.FileStore("relative", -1), rank=rank, world_size=2)
        os.mkdir(str(rank))
        os.chdir(str(rank))
        for _ in range(2):
            assert torch_ext.shrink(timeout=20 * SHORT) == [0, 1]
        check_members([0, 1], rank)

    run_placed(body, "aa", backend=None)


@pytest.mark.parametrize(
    ("backend", "env"),
    [
        ("cpu:myext,cuda:gloo", {"TORCH_DIST_INIT_BARRIER": "1"}),
        ("cpu:gloo,cuda:myext", {}),
        ("cpu:gloo,cuda:nccl", {"MYEXT_REPLACE": "nccl"}),
        ("myext", {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}),
    ],
    ids=["gloo for cuda", "gloo for cpu", "replaced", "debug"],
)
def test_a_death_just_after_the_commit_leaves_a_group_that_can_shrink(backend, env):
    def body(rank):
        dist.set_debug_level_from_env()
        init_group(rank, 3, backend, timeout=600)
        before = dist.get_backend(), dist.get_backend_config(), dist.group.WORLD.name(), dict(os.environ)
        if rank == 0:
            interrupt(dist, "destroy_process_group", 1, kill_self)
        assert torch_ext.shrink() == [0, 1, 2]
        assert torch_ext.shrink() == [1, 2]
        assert (dist.get_backend(), dist.get_backend_config(), dist.group.WORLD.name(), os.environ) == before
        check_members([1, 2], rank)
        check_members([1, 2], rank, group=dist.new_group())

    run_placed(body, "aaa", backend=None, env=env, casualties=[0])


def test_a_death_counts_although_the_lifeline_closes_last():
    def body(rank):
        lose({1}, rank)
        probe, answers = lifeline.probe, [{1: True}] * 3
        lifeline.probe = lambda *arguments: answers.pop() if answers else probe(*arguments)
        return torch_ext.group_info().failed_ranks

    assert run_placed(body, "ab", casualties=[1])[0] == (1,)
