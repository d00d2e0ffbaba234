"""`torch_ext.catch_up` gives all ranks one state, and the manual's loop keeps it so."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_ext
from tests.faults.jobs import error_of
from tests.ranks import run_ranks
from tests.survival import soak
from tests.survival.tools import interrupt, kill_self


class Trainer:
    def __init__(self, seed, steps, optimizer=torch.optim.Adam, dtype=torch.float32):
        torch.manual_seed(seed)
        self.dtype = dtype
        self.module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)).to(dtype)
        self.optimizer = optimizer(self.module.parameters(), lr=0.1)
        self.holders = (
            self.module,
            self.optimizer,
            torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9),
        )
        self.train(steps)

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.module(torch.arange(8.0, dtype=self.dtype).view(2, 4))[0].square().sum().backward()
            self.optimizer.step()
            self.holders[2].step()

    def state(self):
        facts = [
            self.module.state_dict(),
            self.optimizer.state_dict()["state"],
            self.holders[2].get_last_lr(),
        ]
        return copy.deepcopy(facts)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["myext", "gloo"])
def test_all_get_the_state_of_the_first_rank_that_is_furthest(backend):
    def body(rank):
        for counts in [(0, 2, 1), (0, 0, 0), (1, 3, 3)]:
            trainer, source = Trainer(rank, counts[rank]), Trainer(counts.index(max(counts)), max(counts))
            assert torch_ext.catch_up(counts[rank], *trainer.holders) == max(counts)
            trainer.train(1)
            source.train(1)
            assert_same(trainer.state(), source.state())
        assert torch_ext.catch_up(rank) == 2
        # Loading casts a part of this one's state to the weights' dtype.
        trainer = Trainer(rank, rank, torch.optim.NAdam, torch.float64)
        torch_ext.catch_up(rank, *trainer.holders)
        trainer.train(2)
        return trainer.state()

    first, *others = run_ranks(body, 3, backend=backend)
    assert_same(others, [first, first])


def test_a_death_in_the_middle_leaves_each_state_whole():
    def body(rank):
        trainer = Trainer(rank, rank)
        before = trainer.state()
        if rank == 2:
            interrupt(torch, "frombuffer", 1, kill_self)  # It has told the size of its state.
        assert "rank 2 died" in error_of(torch_ext.catch_up, rank, *trainer.holders)
        assert_same(trainer.state(), before)
        torch_ext.shrink()
        assert torch_ext.catch_up(rank, *trainer.holders) == 1
        assert_same(trainer.state(), Trainer(1, 1).state())

    run_ranks(body, 3, casualties=[2])


def test_bad_arguments_raise_on_all_ranks_and_leave_the_group_usable():
    class Unpicklable(torch.nn.Module):
        def state_dict(self):
            return {"lock": threading.Lock()}

    def body(rank):
        module = torch.nn.Linear(4, 4)
        sharded = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
        for kind, words, arguments in [
            (TypeError, "step must be an integer, got Linear", [module]),
            (TypeError, "list lacks state_dict", [0, [module]]),
            (ValueError, "rank 0 passed 0 holders, unlike rank 1", [0, *[module] * rank]),
            (ValueError, "rank 1 cannot pickle", [rank, Unpicklable()]),
            (ValueError, "sharded", [0, sharded]),
            (ValueError, "sharded", [0, torch.optim.Adam(sharded.parameters())]),
        ]:
            with pytest.raises(kind, match=words):
                torch_ext.catch_up(*arguments)
        dist.barrier()

    run_ranks(body, 2)


def test_a_dry_run_does_not_reach_the_peers():
    def body(rank):
        if rank == 1:
            with torch_ext.dry_run():
                assert torch_ext.catch_up(3, *Trainer(rank, 3).holders) == 3
        dist.barrier()

    run_ranks(body, 2)


@pytest.mark.between_hosts
@pytest.mark.parametrize("seed", [0, 1])
def test_the_manuals_loop_ends_alike_on_all_survivors(seed, engine):
    assert soak.run_job(seed, engine, timeout=8)
