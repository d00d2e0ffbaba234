"""Measures a step of a rank, and finds the steps of a script."""

import gc
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torch_ext._costs.plan import files
from torch_ext._costs.plan.events import Posted, Wait
from torch_ext._costs.plan.link import Outcome
from torch_ext._costs.plan.memory import Peak
from torch_ext._costs.plan.rank import Rank

_STEPS_OF_STATIC_GRAPH = 3  # It learns the graph first, and so agrees on its buckets one step later.
_PATIENCE = 16
"""The steps that another optimizer may take while the one that ends steps takes none."""


class Steps:
    def __init__(self, rank: Rank, warmup: int, end: Callable[[Outcome], NoReturn]) -> None:
        self._rank, self._warmup, self._end = rank, warmup, end
        self._last: tuple[range, Peak, dict[str, int]] | None = None
        self.follows_optimizers = False
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """All that the script has made."""
        self._leader: Optimizer | None = None
        self._notes: list[str] = []
        self._count = 0
        self._others: Counter[int] = Counter()

    def warmup(self) -> int:
        modules = self._rank.scopes.modules.values()
        is_static = any(isinstance(each, DistributedDataParallel) and each.static_graph for each in modules)
        return max(self._warmup, _STEPS_OF_STATIC_GRAPH) if self._warmup and is_static else self._warmup

    def start(self, *, collects_garbage: bool = False) -> None:
        rank = self._rank
        rank.calls.newest_work = None
        if not collects_garbage:  # When the collector happens to run would move the peak.
            gc.collect()
            gc.disable()
        rank.scopes.name_modules()
        rank.mark_modules()
        rank.unsupported_ops.clear()
        rank.memory.start_measuring()
        rank.timeline.start_measuring()

    def stop(self) -> None:
        rank = self._rank
        rank.mark_modules()
        self._last = rank.timeline.stop_measuring(), rank.memory.stop_measuring(), dict(rank.unsupported_ops)

    def after_step_of(self, optimizer: Optimizer) -> None:
        """With several optimizers, a step lasts until the first of them steps again."""
        if not self.follows_optimizers:
            return
        self._others[id(optimizer)] += 1
        if self._leader is None or self._others[id(optimizer)] > _PATIENCE:
            self._leader, self._count = optimizer, 0
        if optimizer is not self._leader:
            return
        self._count += 1
        self.stop()
        if self._count > self.warmup():
            self._note_idle_optimizers()
            self.finish(is_cut=True)
        self._others.clear()
        self.start()

    def _note_idle_optimizers(self) -> None:
        def parameters(optimizer: Optimizer) -> set[int]:
            return {id(each) for group in optimizer.param_groups for each in group["params"]}

        updated = {key for each in self.optimizers if id(each) in self._others for key in parameters(each)}
        if any(not parameters(each) <= updated for each in self.optimizers):
            self._notes.append("An optimizer took no step in the measured one. Try another --warmup.")

    def finish(self, *, is_cut: bool = False) -> NoReturn:
        rank, log, note = self._rank, self._rank.timeline.log, self._notes.append
        if self._last is None:
            self.stop()
        assert self._last is not None
        step, peak, unsupported_ops = self._last
        calls = [event for event in log[step.start : step.stop] if isinstance(event, Posted)]
        number = (self._count or None) if self.follows_optimizers else self.warmup() + 1
        if is_cut:
            note(f"The plan ended the script after step {number}, and has not checked what follows.")
        elif self.follows_optimizers and number:
            note(f"The script ended after step {number}, which may be before its steady state.")
        self._end(
            Outcome(
                log=[event for at, event in enumerate(log) if at in step or isinstance(event, Posted | Wait)],
                costs=[(call, replace(call.cost, group=()), call.phase) for call in calls if call.cost],
                unfinished=[call for call in calls if is_cut and not call.is_waited_for],
                peak=peak,
                step=number,
                unsupported_ops=unsupported_ops,
                guessed_at=list(rank.tensors.guessed_at),
                left_alone=list(files.left_alone),
                notes=self._notes,
            )
        )
