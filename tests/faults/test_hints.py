"""A mismatch says what is likely to have brought the calls together."""

import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import thop
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from tests.faults.jobs import common, error_of, near_and_far
from tests.ranks import run_placed


class Summing(torch.nn.Linear):
    def __init__(self, async_op=False):
        super().__init__(2, 2)
        self.group, self.async_op = dist.new_group(), async_op

    def forward(self, x):
        if work := dist.all_reduce(super().forward(x).detach(), group=self.group, async_op=self.async_op):
            work.wait()


def under_flop_counter(model):
    with FlopCounterMode(display=False):
        model(torch.ones(1, 2))


@near_and_far
def test_a_rank_that_runs_the_model_alone_is_pointed_to_dry_run(placement):
    alone = [
        under_flop_counter,
        lambda model: thop.profile(model, (torch.ones(1, 2),), verbose=False),
        lambda model: model(torch.ones(1, 2)),
    ]
    going_on = [lambda model: dist.barrier(model.group), lambda model: model(torch.ones(3, 2))]

    def body(rank):
        for async_op in (False, True):
            for steps in [(first, second) for first in alone for second in going_on]:
                assert error_of(steps[rank], Summing(async_op)).endswith("`with torch_ext.dry_run():`.")
        return error_of(Summing(), torch.ones(1 + rank, 2))

    assert common(run_placed(body, placement)).endswith("rank 1: all_reduce SUM float32[4]")


@pytest.mark.parametrize("placement", ["aabb"])
@pytest.mark.parametrize("alone", [{0}, {3}, {2, 3}])
def test_so_is_any_rank_of_several_hosts(placement, alone):
    def body(rank):
        model = Summing()
        return error_of(model, torch.ones(1, 2)) if rank in alone else error_of(dist.barrier, model.group)

    assert common(run_placed(body, placement)).endswith("`with torch_ext.dry_run():`.")


@pytest.mark.parametrize("placement", ["aabb"])
def test_calls_that_agree_pay_nothing_for_that_hint(placement):
    def body(rank):
        model = Summing()
        before = resource.getrusage(resource.RUSAGE_CHILDREN)  # Stacks are taken in a child.
        for _ in range(20):
            model(torch.ones(1, 2))
        return resource.getrusage(resource.RUSAGE_CHILDREN) == before

    assert run_placed(body, placement) == [True] * 4


@near_and_far
def test_two_threads_on_one_group_are_named(placement):
    def body(rank):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(dist.barrier, earlier := dist.new_group()).result()
            for _ in range(40):
                dist.barrier(earlier)
            assert "thread" not in error_of(dist.all_reduce, torch.ones(rank), group=earlier)
            if rank == 0:
                return error_of(dist.all_reduce, torch.ones(1))
            return pool.submit(error_of, dist.barrier).result()

    assert common(run_placed(body, placement)).splitlines()[-1] == (
        "Several threads of rank 1 use this group, and threads take turns differently on each rank. "
        "Give each thread a group of its own, as in async_save(..., process_group=dist.new_group())."
    )
