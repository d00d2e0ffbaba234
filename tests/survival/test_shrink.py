"""`torch_ext.shrink` makes the survivors the default group."""

import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_ext
from tests.faults.jobs import await_marks, backend_of, error_of, gather_pids, init_over_tcp, mark, stop
from tests.jobs import run_fresh
from tests.placements import NCCL, ROUTES, placed
from tests.ranks import init_group, run_placed, run_ranks
from tests.survival.tools import check_members, kill_self, lose

SHORT = timedelta(seconds=1)


@pytest.mark.parametrize(
    ("placement", "victims"), [("aaaa", [0, 2]), ("aabb", [3]), ("aabb", [0, 1]), ("abcd", [1, 3])], ids=str
)
def test_survivors_learn_who_died_and_go_on_in_order(placement, victims):
    survivors = [rank for rank in range(4) if rank not in victims]

    def body(rank):
        assert torch_ext.group_info().failed_ranks == ()
        hook = sys.excepthook
        lose(victims, rank)
        assert torch_ext.group_info().failed_ranks
        while torch_ext.group_info().failed_ranks != tuple(victims):
            time.sleep(0.01)
        assert torch_ext.group_info().lost_ranks == tuple(victims)
        assert torch_ext.shrink() == survivors
        check_members(survivors, rank)
        info = torch_ext.group_info()
        assert (info.failed_ranks, info.error, dist.get_backend()) == ((), None, "myext")
        assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(len(survivors)))
        assert backend_of().options._timeout == timedelta(seconds=600)
        assert sys.excepthook is hook

    run_placed(body, placement, casualties=victims)


@pytest.mark.parametrize("placement", ["aaaa", "abca"])
def test_a_death_in_one_subgroup_reaches_ranks_that_wait_in_another(placement):
    def body(rank):
        with_victim, without = dist.new_group([0, 1]), dist.new_group([0, 2])
        dist.barrier()
        if rank == 1:
            await_marks(0, 2, 3)
            kill_self()
        mark(rank)
        if rank == 3:
            error_of(dist.recv, torch.ones(1), 2)
        else:
            group = without if rank else with_victim
            error_of(dist.barrier, group)
            assert torch_ext.group_info(group).failed_ranks == (() if rank else (1,))
        assert torch_ext.group_info().failed_ranks == (1,)
        assert torch_ext.shrink() == [0, 2, 3]
        assert list(dist.distributed_c10d._world.pg_map) == [dist.group.WORLD]
        if rank != 3:
            error_of(without.barrier)
        pair = dist.new_group([1, 2])
        if rank:
            check_members([2, 3], rank, group=pair)

    run_placed(body, placement, casualties=[1])


def test_a_forked_child_does_not_answer_for_its_dead_parent():
    def body(rank):
        if rank == 2 and os.fork() == 0:
            signal.alarm(40)
            await_marks("shrunk")
            os._exit(0)
        lose([1], rank)
        if rank == 2:  # No group connects to it any more.
            kill_self()
        assert torch_ext.shrink() == [0]
        mark("shrunk")
        time.sleep(0.1)  # The mark goes with the job.

    run_placed(body, "abc", casualties=[1, 2])


def stop_rank_0(rank):
    """Returns its process id. Rank 0 is stopped outside any collective."""
    pid, ranks = gather_pids()[0], range(dist.get_world_size())
    mark(rank)
    await_marks(*ranks)
    if rank:
        stop(pid)
    return pid


@pytest.mark.parametrize("placement", ["aaa", "abb"])
def test_a_stopped_rank_is_dropped_and_raises_when_it_comes_back(placement):
    def body(rank):
        stopped = stop_rank_0(rank)
        if rank == 0:
            await_marks("shrunk")
            error_of(dist.barrier)
            for _ in range(2):
                assert "the others have dropped rank 0" in error_of(torch_ext.shrink, timeout=SHORT)
            return
        assert torch_ext.group_info().failed_ranks == ()
        assert torch_ext.shrink(timeout=2 * SHORT) == [1, 2]
        check_members([1, 2], rank)
        mark("shrunk")
        os.kill(stopped, signal.SIGCONT)

    run_placed(body, placement)


def test_a_stopped_rank_that_comes_back_in_time_does_not_drop_those_who_hung_up():
    def body(rank):
        stopped = stop_rank_0(rank)
        if rank == 0:
            await_marks("hung up")
            error_of(lambda: [dist.barrier() for _ in range(2)])  # Rank 1 did enter the first.
            mark("back")
        else:
            dist.group.WORLD.set_timeout(SHORT / 10)
            error_of(dist.barrier)
            time.sleep(0.6)
            mark("hung up")
            os.kill(stopped, signal.SIGCONT)
            await_marks("back")
            time.sleep(0.2)
        assert torch_ext.shrink(timeout=60 * SHORT) == [0, 1]

    run_placed(body, "ab")


def test_bad_arguments_and_too_few_ranks_lose_nothing():
    def body(rank):
        for kind, options in [
            (TypeError, {"min_ranks": 1.5}),
            (TypeError, {"min_ranks": True}),
            (ValueError, {"min_ranks": 0}),
            (ValueError, {"min_ranks": 4}),
            (TypeError, {"timeout": 5}),
            (ValueError, {"timeout": timedelta(0)}),
        ]:
            with pytest.raises(kind, match=next(iter(options))):
                torch_ext.shrink(**options)
        check_members([0, 1, 2], rank)
        assert torch_ext.shrink(min_ranks=3, timeout=timedelta.max) == [0, 1, 2]
        lose([1], rank)
        # The highest demand holds for all.
        message = error_of(torch_ext.shrink, min_ranks=3 if rank else 1)
        assert message.endswith("only ranks 0, 2 would go on, but min_ranks is 3")
        assert torch_ext.shrink(min_ranks=2) == [0, 2]
        check_members([0, 2], rank)

    run_placed(body, "aaa", casualties=[1])


def test_it_needs_a_default_group_of_ours_that_is_open():
    def body(rank):
        with pytest.raises(ValueError, match="not been initialized"):
            torch_ext.shrink()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.raises(ValueError, match='backend="myext"'):
            torch_ext.shrink()
        dist.destroy_process_group()
        torch_ext.ensure_process_group().abort()
        assert "can no longer use it" in error_of(torch_ext.shrink)

    run_ranks(body, 1, backend=None)


def test_a_set_up_that_keeps_failing_raises_its_cause_on_all_ranks():
    def body(rank):
        os.environ["MYEXT_CHECKS"] = "typo" if rank else ""
        assert "rank 1: MYEXT_CHECKS='typo'" in error_of(torch_ext.shrink)
        del os.environ["MYEXT_CHECKS"]
        assert torch_ext.shrink() == [0, 1]

    run_placed(body, "aa")


def test_a_store_in_rank_0_serves_until_that_rank_dies():
    def body(rank):
        init_over_tcp(rank, 4)
        lose([3], rank)
        assert torch_ext.shrink() == [0, 1, 2]
        lose([0], rank)
        assert "the store lives in rank 0" in error_of(torch_ext.shrink)

    run_placed(body, "aaaa", backend=None, casualties=[0, 3])


def test_a_store_in_a_stopped_rank_is_given_up_at_the_timeout():
    def body(rank):
        init_over_tcp(rank, 2)
        pids = gather_pids()
        if rank:
            stop(pids[0])
            assert "did not answer within the timeout of 1 s" in error_of(torch_ext.shrink, timeout=SHORT)
            os.kill(pids[0], signal.SIGCONT)

    run_placed(body, "aa", backend=None)


@pytest.mark.parametrize(("backend", "replace"), [("myext", ""), ("gloo", "gloo"), ("cpu:myext", "")])
def test_ddp_and_fsdp_train_on_the_survivors(backend, replace):
    def gradient(model, module, rank):
        module.zero_grad()
        model(torch.full((1, 4), float(rank))).sum().backward()
        return module.weight.grad

    def body(rank):
        init_group(rank, 3, backend, timeout=600)
        name = dist.group.WORLD.name()
        module = torch.nn.Linear(4, 2)
        old = DistributedDataParallel(module)
        for _ in range(3):
            gradient(old, module, rank)
        lose([1], rank)  # The next backward pass thus ends half way, with `old` still awaiting gradients.
        with pytest.raises(RuntimeError, match="rank 1 died"):
            gradient(old, module, rank)
        torch_ext.shrink()
        assert (dist.get_backend(), dist.group.WORLD.name()) == (backend, name)
        assert torch_ext.group_info().replaces == (("gloo",) if replace else ())
        model = DistributedDataParallel(module)
        for _ in range(3):
            assert torch.equal(gradient(model, module, rank), torch.ones(2, 4))
        with pytest.raises(RuntimeError, match="rank 1 died"):
            gradient(old, module, rank)
        sharded = fully_shard(torch.nn.Linear(4, 2), mesh=init_device_mesh("cpu", (2,)))
        assert torch.equal(gradient(sharded, sharded, rank).full_tensor(), torch.ones(2, 4))

    run_placed(body, "aaa", backend=None, env={"MYEXT_REPLACE": replace}, casualties=[1])


@placed(*(placement for placement in ROUTES if placement.size > 2))
def test_every_gpu_route_goes_on(placement):
    def body(member):
        member.init()
        member.check_group()
        lose([0], member.rank, member.device)
        assert torch_ext.group_info().failed_ranks == (0,)
        assert torch_ext.shrink() == [1, 2]
        check_members([1, 2], member.rank, member.device)
        return torch_ext.group_info().gpu_route

    # The route is chosen anew, and the survivors of the mixed placement have a GPU each.
    route = "nccl" if placement.route == "host" else placement.route
    assert run_fresh(placement, body, casualties=[0]) == [None, route, route]


def test_a_bound_device_stays_bound_and_connected():
    def body(member):
        member.init(device_id=member.device)
        lose([1], member.rank)
        torch_ext.shrink()
        assert (dist.group.WORLD.bound_device_id, torch_ext.group_info().gpu_route) == (member.device, "nccl")
        check_members([0, 2], member.rank, member.device, dist.new_group())

    run_fresh(NCCL, body, casualties=[1])
