"""`plan`: runs the user's program as the ranks of a pretend job."""

import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch

from torch_ext._costs.analyze.report import heavy_ops_notice
from torch_ext._costs.plan.gpu.runtime import USUAL_MEMORY
from torch_ext._costs.plan.job import Job
from torch_ext._costs.plan.processes import rank_server
from torch_ext._costs.plan.programs import Function, Program, Setup
from torch_ext._costs.plan.rank import Rank
from torch_ext._costs.plan.result import Plan, plan_of
from torch_ext._costs.plan.runner import Runner

_MOST_RANKS = 1 << 20
_USUAL_RANKS_PER_HOST = 8


def plan(
    setup: Setup,
    world_size: int,
    ranks: Iterable[int] | Literal["all"] = (0,),
    *,
    warmup: int = 2,
    ranks_per_host: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Plan:
    """Costs a training step of a job of any size, and finds where it would hang, without launching it.

    It needs no process group, no GPU and no memory for tensors, and leaves a live job as it was.

    Args:
        setup: runs once in each pretend rank's process, and returns the function that takes one step.
        world_size: the number of ranks in the job.
        ranks: those to cost and to play against each other: a list, or "all".
        warmup: the steps before the one that is measured.
        ranks_per_host: for torchrun's variables, and the number of GPUs. By default 8.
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
    return run_plan(Function(setup), world_size, ranks, warmup, ranks_per_host, None, progress)


def run_plan(
    program: Program,
    world_size: int,
    ranks: Iterable[int] | Literal["all"],
    warmup: int,
    ranks_per_host: int | None,
    memory_bytes: int | None,
    progress: Callable[[int, int], None] | None,
) -> Plan:
    _check_int("world_size", world_size, 1, _MOST_RANKS)
    _check_int("warmup", warmup, 0, _MOST_RANKS)
    ranks_per_host = _USUAL_RANKS_PER_HOST if ranks_per_host is None else ranks_per_host
    _check_int("ranks_per_host", ranks_per_host, 1, _MOST_RANKS)
    wanted = _checked_ranks(ranks, world_size)
    if Rank.current:
        raise RuntimeError("myext: plan cannot be called inside a plan")
    with tempfile.TemporaryDirectory(prefix="myext-plan-") as scratch:
        runner = Runner(
            program=program,
            world_size=world_size,
            ranks_per_host=min(ranks_per_host, world_size),
            warmup=warmup,
            gpu_bytes=memory_bytes or USUAL_MEMORY,
            scratch=scratch,
            preloads=len(wanted) > 2,  # It costs as much as the imports of two ranks.
        )
        with rank_server(runner) as start:
            job = Job(wanted, start, progress or (lambda *_: None))
            play, problems = job.run()
    result = plan_of(world_size, wanted, job.outcomes, problems, play.order, memory_bytes)
    if notice := heavy_ops_notice(sum((Counter(each.unsupported_ops) for each in result.ranks), Counter())):
        warnings.warn(f"myext: {notice}", stacklevel=3)
    return result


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
