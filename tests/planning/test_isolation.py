"""A plan refuses bad arguments, and leaves the process as it found it."""

import contextlib
import functools
import gc
import io
import os
import random
import re
import signal
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.utils import _python_dispatch

import torch_ext
from tests.ranks import run_ranks

from .tools import plan_of, results_of


def idle():
    return lambda: None


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((None, 2), TypeError, "needs a function"),
        ((nn.ReLU(), 2), TypeError, "needs a function"),
        ((lambda: None, 2), TypeError, "setup must return the function"),
        ((lambda: lambda: (yield), 2), TypeError, "generator"),
        ((idle, 0), ValueError, "world_size must be from 1"),
        ((idle, 10**12), ValueError, "world_size must be from 1"),
        ((idle, 2.0), TypeError, "world_size must be an int"),
        ((idle, True), TypeError, "world_size must be an int"),
        ((idle, 2, [2]), ValueError, "ranks must be from 0 to 1, but is 2"),
        ((idle, 2, [-1]), ValueError, "ranks must be from 0 to 1"),
        ((idle, 2, ["0"]), TypeError, "ranks must be an int"),
        ((idle, 2, []), ValueError, "ranks is empty"),
        ((idle, 2, 1), TypeError, "a list of ranks"),
        ((idle, 2, "some"), ValueError, "a list of ranks"),
        ((lambda: torch_ext.plan(idle, 2), 2), RuntimeError, "inside a plan"),
        ((lambda: dist.broadcast(torch.ones(1), group_src=2), 2), ValueError, "root rank 2 is outside"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        torch_ext.plan(*arguments)


def test_ranks_as_people_write_them():
    for ranks, expected in ((" ALL ", [0, 1, 2]), (range(1, 3), [1, 2]), ((2, 0, 2), [2, 0])):
        assert [each.rank for each in torch_ext.plan(idle, 3, ranks).ranks] == expected


def test_tensors_from_outside_are_read_but_never_written():
    data, model = torch.ones(3).share_memory_(), nn.Linear(3, 3)

    def step(rank):
        data.add_(rank)
        dist.all_reduce(data)
        return data[0].item(), data.tolist()

    assert results_of(step, 2)[1] == {0: [3, [3, 3, 3]], 1: [3, [3, 3, 3]]}
    assert data.tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match=r"test_isolation\.py:\d+.* Build the model inside setup"):
        plan_of(lambda rank: model(data).sum().backward())
    assert model.weight.grad is None


def test_each_rank_has_its_own_globals_random_state_and_default_dtype():
    seen = []

    def step(rank):
        seen.append(rank)
        random.seed(rank)
        torch.set_default_dtype((torch.float64, torch.bfloat16)[rank])
        dist.all_gather_object([None] * 2, rank)
        return seen, random.random(), str(torch.ones(1).dtype)

    assert results_of(step, 2)[1] == {
        0: [[0], random.Random(0).random(), "torch.float64"],
        1: [[1], random.Random(1).random(), "torch.bfloat16"],
    }
    assert seen == []


def test_a_rank_that_dies_is_named():
    with pytest.raises(RuntimeError, match="pretend rank 1 died"):
        plan_of(lambda rank: rank == 1 and os.kill(os.getpid(), signal.SIGKILL), 2)


def test_an_error_of_a_class_that_the_caller_lacks_keeps_its_text_and_line():
    def step(rank):
        raise type("Local", (Exception,), {})("too wide")

    with pytest.raises(RuntimeError, match="Local: too wide") as raised:
        plan_of(step, 1)
    assert "test_isolation.py" in str(raised.value.__cause__)


def state():
    classes = (nn.Module, dist.Work, dist.ProcessGroup, torch.UntypedStorage, torch.cpu.Stream)
    return (
        [dict(vars(each)) for each in (*classes, torch._subclasses.FakeTensor, dist.distributed_c10d)],
        (
            torch.get_rng_state().tolist(),
            random.getstate(),
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
        ),
        (_python_dispatch._get_current_dispatch_mode_stack(), _python_dispatch.is_in_torch_dispatch_mode()),
        (gc.isenabled(), threading.enumerate(), dist.get_world_size(), dist.distributed_c10d.get_pg_count()),
    )


def interrupt(caller):
    os.kill(caller, signal.SIGINT)
    while True:
        torch.ones(1)


def test_a_live_job_goes_on_however_the_plan_ends():
    def ending_in(end):
        def step(rank):
            torch.manual_seed(rank), random.random(), torch.set_grad_enabled(False)
            torch.set_default_dtype(torch.float64)
            with torch.utils.flop_counter.FlopCounterMode(display=False):
                dist.new_group([0, 1])
                dist.all_gather_object([None] * 2, rank)
                if rank == 1:
                    end()

        return plan_of(step, 2, warmup=0)

    def body(rank):
        group = dist.new_group()
        torch_ext.plan(idle, 1)  # For its imports.
        before = state()
        if rank == 0:
            for end in (dist.destroy_process_group, dist.distributed_c10d._abort_process_group):
                for target in (None, group):
                    with torch_ext.dry_run(4):
                        end(target)
            assert ending_in(dist.destroy_process_group).problems == []
            assert ending_in(lambda: dist.recv_object_list([None], 0)).problems
            with pytest.raises(ZeroDivisionError) as raised:
                ending_in(lambda: 1 / 0)
            assert raised.value.__notes__ == ["myext: raised on rank 1 of a plan for 2 ranks"]
            with pytest.raises(KeyboardInterrupt):
                ending_in(functools.partial(interrupt, os.getpid()))
            with pytest.raises(RuntimeError, match="made outside the plan"):
                ending_in(lambda: group.allreduce([torch.ones(1)]))
        assert state() == before
        return functional.all_reduce(torch.tensor([rank + 1]), "sum", group).tolist()

    assert run_ranks(body, 2) == [[3], [3]]


def test_a_process_in_which_torch_refuses_to_fork_autograd():
    source = """def step(rank):
        print("stepping")
        nn.Linear(2, 3).cuda()(torch.ones(2).cuda()).sum().backward()
        print(torch.randn(1).item() > 0, file=io.StringIO())"""

    def body(rank):
        torch.utils.backend_registration._setup_privateuseone_for_python_backend()  # Any device will do.
        torch.ones(1, requires_grad=True).sum().backward()
        exec(compile(source, "cell.py", "exec"), notebook := {"torch": torch, "nn": nn, "io": io})
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            plan = plan_of(notebook["step"], 1, warmup=0)
        return plan.ranks[0].flops["backward"], printed.getvalue(), plan.guesses

    [(flops, printed, [line])] = run_ranks(body, 1, backend=None)
    assert (flops, printed) == (12, "stepping\n")
    assert re.fullmatch(r"cell\.py:4, from \S+/tools\.py:\d+", line)
