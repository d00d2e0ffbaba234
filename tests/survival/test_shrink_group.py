"""torch's own `shrink_group` works on myext."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import SHRINK_ABORT

import torch_ext
from tests.faults.jobs import await_marks, error_of, mark
from tests.jobs import run_fresh
from tests.placements import NCCL
from tests.ranks import run_placed
from tests.survival.tools import check_members, lose


@pytest.mark.parametrize(("placement", "backend"), [("aaaa", "myext"), ("abab", "gloo")])
def test_a_healthy_default_group_shrinks_twice(placement, backend):
    def body(rank):
        members, name = [0, 1, 2, 3], dist.group.WORLD.name()
        for excluded in (0, 2):
            if rank == excluded:
                assert "destroyed the group" in error_of(dist.barrier)
                assert "the others have dropped" in error_of(torch_ext.shrink)
                return
            assert dist.shrink_group([members.index(excluded)]) is dist.group.WORLD
            members.remove(excluded)
            check_members(members, rank)
        assert dist.get_process_group_ranks(dist.group.WORLD) == [1, 3]
        assert (dist.get_backend(), dist.group.WORLD.name()) == (backend, name)
        check_members(members, rank, group=dist.new_group())
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()
        assert torch_ext.shrink() == [0, 1]
        check_members(members, rank)

    run_placed(body, placement, backend=backend, env={"MYEXT_REPLACE": "gloo"})


@pytest.mark.parametrize("placement", ["aaaa", "aabc"])
def test_a_failed_group_shrinks_once_the_list_is_right(placement):
    def body(rank):
        lose([1, 3], rank)
        assert "disagree on whom to exclude" in error_of(dist.shrink_group, [3 if rank else 1])
        assert "again with [1, 3]" in error_of(dist.shrink_group, [1])
        dist.shrink_group([1, 3], shrink_flags=SHRINK_ABORT)
        check_members([0, 2], rank)

    run_placed(body, placement, casualties=[1, 3])


@pytest.mark.parametrize(
    "lists", [[[1], [2]], [[1], [3], [3]], [[1, 3], [3], [3]], [[1], None, [1]]], ids=str
)
def test_a_wrong_list_drops_nobody(lists):
    """The last rank dies. Rank 1 is excluded by mistake, and may know nothing of the first call."""
    dead = len(lists)

    def body(rank):
        lose([dead], rank)
        if lists[rank]:
            assert "could not shrink" in error_of(dist.shrink_group, lists[rank])
        mark(rank)
        await_marks(*range(dead))
        dist.shrink_group([dead])
        check_members(list(range(dead)), rank)

    run_placed(body, "a" * (dead + 1), casualties=[dead])


def test_a_subgroup_shrinks_by_its_own_ranks_and_leaves_the_job_alone():
    def body(rank):
        group = dist.new_group([1, 2, 3])
        if rank > 1:
            group = dist.shrink_group([0], group)
            assert dist.get_process_group_ranks(group) == [2, 3]
            assert torch_ext.group_info(group).hosts[0].ranks == (2, 3)
            check_members([2, 3], rank, group=group)
        check_members([0, 1, 2, 3], rank)

    run_placed(body, "aaaa")


def test_two_ranks_that_exclude_each_other_do_not_both_go_on():
    def body(rank):
        if rank:
            await_marks("shrunk")
            assert "the others have dropped rank 1" in error_of(dist.shrink_group, [0])
        else:
            assert dist.shrink_group([1]).size() == 1
            mark("shrunk")

    run_placed(body, "ab")


def test_the_new_group_serves_every_device_of_the_old():
    def body(member):
        member.init()
        member.check_group()
        if member.rank != 1:
            dist.shrink_group([1])
            for device in ("cpu", member.device):
                check_members([0, 2], member.rank, device)

    run_fresh(NCCL, body)
