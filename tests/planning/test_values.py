"""Constants carry their values between ranks, and other values are refused."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

import torch_ext
from tests.ranks import run_ranks

from .tools import marked_lines, plan_of


def exchange(rank):
    """Everything that a rank of three reads."""
    own, seen = torch.arange(6) + 10 * rank, []

    def after(call, output, *args, **kwargs):
        call(output, *args, **kwargs)
        seen.append([each.tolist() for each in output] if isinstance(output, list) else output.tolist())

    def empty(*shape):
        return torch.empty(shape, dtype=torch.int64)

    for op in ("SUM", "PRODUCT", "MIN", "MAX", "AVG", "BXOR"):
        after(dist.all_reduce, own.clone(), getattr(dist.ReduceOp, op))
    after(dist.reduce, own.float(), 1)
    after(dist.broadcast, own.clone().view(2, 3).t(), 2)
    after(dist.all_gather, [empty(peer + 1) for peer in range(3)], own[: rank + 1])
    after(dist.all_gather_into_tensor, empty(18), own)
    after(dist.reduce_scatter_tensor, empty(2), own)
    after(dist.reduce_scatter, empty(2), list(own.chunk(3)))
    after(dist.scatter, empty(2), list(own.chunk(3)) if rank == 1 else None, 1)
    after(dist.all_to_all, [empty(2) for _ in range(3)], list(own.chunk(3)))
    after(dist.all_to_all_single, empty(6), own)
    after(dist.all_to_all_single, empty(3 * (rank + 1)), own, [rank + 1] * 3, [1, 2, 3])
    table = empty(3, 6)
    dist.gather(own, list(table) if rank == 0 else None)
    seen.append(table[1:, ::2].tolist() if rank == 0 else None)
    seen.append(functional.all_reduce(own, "sum", dist.group.WORLD).tolist())

    work = dist.isend(own, (rank + 1) % 3)
    after(dist.recv, empty(6), (rank - 1) % 3)
    work.wait()
    own[1:3] = -1
    seen += [own[own > 0].tolist(), int(own.sum()), bool(own.any()), own.numpy().tolist(), f"{own[0]:03}"]

    objects, gathered, one = [{"from": rank}, "x" * rank], [None] * 3, [None]
    dist.broadcast_object_list(objects, 2)
    dist.all_gather_object(gathered, ("y" * 100 * rank, torch.tensor([rank, 0.5])))
    dist.scatter_object_list(one, ["a", "bb", "ccc"], 0)
    return [*seen, objects, [(text, tensor.tolist()) for text, tensor in gathered], one]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_ranks_read_what_real_ranks_do():
    real, pretend = run_ranks(exchange, 3), {}
    for ranks in ("all", [1]):
        plan = plan_of(lambda rank: pretend.update({rank: exchange(rank)}), 3, ranks, warmup=0)
        assert plan.problems == []
        assert [pretend.pop(each.rank) for each in plan.ranks] == [real[each.rank] for each in plan.ranks]


def test_only_the_ranks_whose_values_are_read_run_and_only_as_far_as_needed():
    events = []

    def setup():
        events.append(("setup", dist.get_rank()))
        size, tokens = torch.tensor([dist.get_rank()]), torch.tensor(7.0)
        dist.broadcast(size, 5)
        dist.all_reduce(tokens)
        x = torch.randn(size.item(), 2) / tokens
        events.append(("done", dist.get_rank()))
        return lambda: x @ x.T

    assert torch_ext.plan(setup, 1024).ranks[0].flops["forward"] == 2 * 5 * 5 * 2
    assert events == [("setup", 0), ("setup", 5), ("done", 0)]


def test_a_long_chain_of_values():
    def step(rank):
        count = torch.zeros(())
        for _ in range(1100):
            count += 1
        assert count.item() == 1100

    assert plan_of(step, 1, warmup=0).problems == []


def test_a_loss_may_be_logged(capsys):
    def step(rank):
        loss = nn.Linear(2, 2)(torch.ones(2)).sum()
        dist.all_reduce(loss)
        total = 0.0 + round(loss.item() / 4, 2)
        print(f"{total:.3f} {loss:.1f} {(loss * total).expand(2).tolist()}")

    plan_of(step, ranks=[0], warmup=0)
    assert capsys.readouterr().out == "? ? [?, ?]\n"


def received():
    x = torch.zeros(3) if dist.get_rank() == 0 else torch.randn(3)
    dist.broadcast(x, 1)
    return x


def overwritten_in_part():
    x = torch.zeros(3)
    x[1] = torch.randn(())
    return x


def pickled():
    objects = [torch.randn(3) if dist.get_rank() else None]
    dist.broadcast_object_list(objects, 1)
    return objects[0].view(3)


def running_mean():
    norm = nn.BatchNorm1d(3)
    norm(torch.randn(2, 3))
    return norm.running_mean


USES = [
    lambda x: 1 if x.sum() > 0 else 0,  # here
    lambda x: x.sum().item() > 0,  # here
    lambda x: math.isnan(x[1].item() * 2),  # here
    lambda x: range(int(x.sum())),  # here
    lambda x: torch.zeros(x.long().sum()),  # here
    lambda x: torch.zeros(2, x.long().sum().item()),  # here
    lambda x: torch.ones(9).split(x.long().tolist()),  # here
    lambda x: x[x > 0],  # here
    lambda x: x.nonzero(),  # here
    lambda x: x.unique(),  # here
    lambda x: x.repeat_interleave(x.long()),  # here
    lambda x: torch.equal(x, x + 1),  # here
    lambda x: torch.allclose(x, x + 1),  # here
    lambda x: x.numpy(),  # here
    lambda x: torch.tensor([x.sum().item()]),  # here
    lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),  # here
]


@pytest.mark.parametrize(
    ("make", "use"),
    [
        *((lambda: torch.randn(3), use) for use in USES),
        *(
            (make, USES[0])
            for make in (lambda: torch.empty(3), received, pickled, overwritten_in_part, running_mean)
        ),
    ],
)
def test_code_that_depends_on_a_fake_value_is_refused(make, use):
    with pytest.raises(RuntimeError, match=f"{marked_lines(use)[0]}.* depends on the value of a fake tensor"):
        plan_of(lambda rank: use(make()), 2, [0])
