"""`plan`: runs the user's step as the ranks of a pretend job."""

import gc
import inspect
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch.nn.parallel import DistributedDataParallel

from torch_ext._costs.analyze.report import heavy_ops_notice
from torch_ext._costs.plan import hooks
from torch_ext._costs.plan.job import Job
from torch_ext._costs.plan.places import place_of
from torch_ext._costs.plan.rank import Rank
from torch_ext._costs.plan.result import Plan, RankPlan, summarize
from torch_ext._costs.plan.unknown import UnknownNumber, ValueNeeded
from torch_ext._costs.pretend.patches import restoring
from torch_ext._costs.pretend.snapshot import Snapshot
from torch_ext._costs.pretend.world import World

Setup = Callable[[], Callable[[], Any]]

_MOST_RANKS = 1 << 20
_STEPS_OF_STATIC_GRAPH = 3  # It learns the graph first, and so agrees on its buckets one step later.
_one_at_a_time = threading.Lock()


def plan(
    setup: Setup,
    world_size: int,
    ranks: Iterable[int] | Literal["all"] = (0,),
    *,
    warmup: int = 2,
    progress: Callable[[int, int], None] | None = None,
) -> Plan:
    """Costs a training step of a job of any size, and finds where it would hang, without launching it.

    It needs no process group, no GPU and no memory for tensors, and leaves a live job as it was.

    Args:
        setup: runs once as each pretend rank, on fake tensors, and returns the function that takes one step.
        world_size: the number of ranks in the job.
        ranks: those to cost and to play against each other: a list, or "all".
        warmup: the steps before the one that is measured.
        progress: gets the number of ranks that have finished, and the number that must.

    >>> import torch, torch_ext
    >>> def setup():
    ...     model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100, 10, bias=False))
    ...     return lambda: model(torch.randn(8, 100)).sum().backward()
    >>> (rank,) = torch_ext.plan(setup, world_size=1024).ranks
    >>> rank.flops, [(call.kind, call.input_bytes) for call in rank.collectives]
    ({'forward': 16000, 'backward': 16000, 'optimizer': 0}, [('all_reduce', 4000)])
    """
    if not callable(setup) or isinstance(setup, torch.nn.Module):
        raise TypeError(f"myext: plan needs a function that returns the step, but got {type(setup).__name__}")
    _check_int("world_size", world_size, 1, _MOST_RANKS)
    _check_int("warmup", warmup, 0, _MOST_RANKS)
    wanted = _checked_ranks(ranks, world_size)
    if hooks.thread.rank:
        raise RuntimeError("myext: plan cannot be called inside a plan")
    measured: dict[int, RankPlan] = {}

    def run_rank(rank: int) -> None:
        measured[rank] = _run_rank(rank, job, setup, warmup)
        job.finished.add(rank)

    with _one_at_a_time, ExitStack() as stack:
        stack.enter_context(restoring(Snapshot()))
        stack.enter_context(hooks.hooked())
        if gc.isenabled():  # When it happens to run would move the peak.
            gc.disable()
            stack.callback(gc.enable)
        job = Job(world_size, wanted, run_rank)
        stack.callback(job.turns.close)
        play, problems = job.run(progress or (lambda *_: None))

    planned = [measured[rank] for rank in wanted if rank in measured]
    if notice := heavy_ops_notice(sum((Counter(each.unsupported_ops) for each in planned), Counter())):
        warnings.warn(f"myext: {notice}", stacklevel=2)
    return Plan(world_size=world_size, ranks=planned, problems=problems, _order=play.order)


def _check_int(name: str, value: object, lowest: int, highest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"myext: {name} must be an int, but is {value!r}")
    if not lowest <= value <= highest:
        raise ValueError(f"myext: {name} must be from {lowest} to {highest}, but is {value}")


def _checked_ranks(ranks: Any, world_size: int) -> list[int]:
    if isinstance(ranks, str) and ranks.strip().lower() == "all":
        return list(range(world_size))
    if isinstance(ranks, str | bytes) or not isinstance(ranks, Iterable):
        kind = ValueError if isinstance(ranks, str) else TypeError
        raise kind(f'myext: ranks must be a list of ranks or "all", but is {ranks!r}')
    listed = list(ranks)
    if not listed:
        raise ValueError("myext: ranks is empty, but must name at least one rank")
    for rank in listed:
        _check_int("each of ranks", rank, 0, world_size - 1)
    return list(dict.fromkeys(listed))


def _run_rank(number: int, job: Job, setup: Setup, warmup: int) -> RankPlan:
    rank = hooks.thread.rank = Rank(number, job)
    world = World(job.world_size, number, rank.calls.join)
    try:
        # Or else autograd's own threads would run the backward pass of tensors on an accelerator.
        with torch.autograd.set_multithreading_enabled(False), rank.snapshot, world.entered(), rank:
            memory = _take_steps(rank, setup, warmup)
    except ValueNeeded:
        raise
    except Exception as error:
        if refusal := _refusal_behind(error, rank.tensors.refusal):
            raise refusal from None
        note = f"myext: raised on rank {number} of a plan for {job.world_size} ranks"
        error.__notes__ = [*getattr(error, "__notes__", ()), note]
        raise
    finally:
        hooks.thread.rank = None
    gc.collect(1)
    return summarize(number, rank.timeline.log, memory, dict(rank.unsupported_ops))


def _refusal_behind(error: BaseException | None, last: ValueNeeded | None) -> ValueNeeded | None:
    """Pipeline stages wrap errors, and torch's argument parser puts its own in their place."""
    while error is not None and not isinstance(error, ValueNeeded):
        place = place_of(reversed(list(traceback.walk_tb(error.__traceback__))))
        if last and last.place.startswith(place):
            return last
        if UnknownNumber.__name__ in str(error):
            return ValueNeeded(place, "it passes on the result of item() or tolist()")
        error = error.__cause__
    return error


def _take_steps(rank: Rank, setup: Setup, warmup: int) -> dict[str, int]:
    step = setup()
    if not callable(step) or isinstance(step, torch.nn.Module):
        raise TypeError(f"myext: setup must return the function that takes a step, but returned {step!r:.80}")
    if inspect.isgeneratorfunction(step) or inspect.iscoroutinefunction(step):
        raise TypeError("myext: setup returned a generator or coroutine function, whose call takes no step")
    if warmup and any(
        isinstance(m, DistributedDataParallel) and m.static_graph for m in rank.scopes.modules.values()
    ):
        warmup = max(warmup, _STEPS_OF_STATIC_GRAPH)
    for _ in range(warmup):
        step()
    rank.calls.newest_work = None
    gc.collect(0)  # With the collector off, all that this rank has made is still young.
    rank.scopes.name_modules()
    rank.mark_modules()
    rank.memory.start_measuring()
    rank.timeline.is_measuring = True
    step()
    rank.mark_modules()
    return rank.memory.stop_measuring()
