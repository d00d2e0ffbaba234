"""Times the peers of one case in turn, on all ranks together.

The default group, on gloo, directs the run. Its waits sleep, so a rank that is early takes no core from one
that is still being timed.
"""

import gc
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from torch_ext._cli.bench.peers import Call

_BATCH_SECONDS = 0.01  # Long enough to drown the clock's cost and the ranks' uneven start.


@dataclass(frozen=True)
class Trial:
    """One peer's way to run a case."""

    call: Call
    align: Call
    transfers_per_call: int = 1
    clean_ups: list[Call] = field(default_factory=list)  # What `call` leaves to be done off the clock.
    # Runs off the clock before each call. A program has just computed what it sends, so that lies in its own
    # core's cache, where the input of the last call would still be in the receiver's.
    write_input: Call | None = None


def measure(trials: dict[str, Trial], rounds: int, device: torch.device) -> dict[str, list[float]]:
    """Returns, for each peer and round, the seconds that one call took on the slowest rank."""
    names = list(trials)
    batch_sizes = {name: _choose_batch_size(trials[name], device) for name in names}
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        # Rotate the order, so that drift and the state of the caches favour no peer.
        for name in (names[(turn + offset) % len(names)] for offset in range(len(names))):
            seconds = _time_batch(trials[name], batch_sizes[name], device)
            samples[name].append(seconds / batch_sizes[name] / trials[name].transfers_per_call)
    return {name: _slowest_rank(samples[name]) for name in names}


def _choose_batch_size(trial: Trial, device: torch.device) -> int:
    size = 1
    while True:
        # The better of two, since one stall would otherwise pass for a slow call.
        seconds = min(_slowest_rank([_time_batch(trial, size, device) for _ in range(2)]))
        if seconds >= _BATCH_SECONDS / 2:
            return math.ceil(size * _BATCH_SECONDS / seconds)
        size *= 4


def _time_batch(trial: Trial, size: int, device: torch.device) -> float:
    gc.disable()
    dist.barrier()
    trial.align()  # gloo's barrier releases the ranks too far apart for a faster peer.
    if trial.write_input and device.type == "cpu":
        seconds = _time_each(trial.call, trial.write_input, size)
    else:
        seconds = _time_together(trial.call, size, device)
    dist.barrier()
    gc.enable()
    while trial.clean_ups:
        trial.clean_ups.pop()()
    return seconds


def _time_each(call: Call, write_input: Call, size: int) -> float:
    seconds, clock = 0.0, time.perf_counter
    for _ in range(size):
        write_input()
        start = clock()
        call()
        seconds += clock() - start
    return seconds


def _time_together(call: Call, size: int, device: torch.device) -> float:
    _finish(device)
    start = time.perf_counter()
    for _ in range(size):
        call()
    _finish(device)
    return time.perf_counter() - start


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _slowest_rank(seconds: Sequence[float]) -> list[float]:
    slowest = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.tolist()
