"""Writes a rank's log. The pretend GPU's streams are torch's CPU streams, which do nothing else."""

import weakref
from typing import Any

import torch

from torch_ext._costs.plan.events import Compute, Event, Mark, Posted, Wait, WaitForMark


class Timeline:
    def __init__(self, log: list[Event]) -> None:
        self.log = log
        self.is_measuring = False
        self._step_start = 0
        self._streams = {torch.cpu.current_stream(): 0}
        self._marks: weakref.WeakKeyDictionary[Any, Mark] = weakref.WeakKeyDictionary()

    def start_measuring(self) -> None:
        self.is_measuring, self._step_start = True, len(self.log)
        self._marks.clear()

    def stop_measuring(self) -> range:
        """The step's entries."""
        self.is_measuring = False
        return range(self._step_start, len(self.log))

    def stream(self, stream: Any = None) -> int:
        return self._streams.setdefault(stream or torch.cpu.current_stream(), len(self._streams))

    def compute(self, phase: str, module: str | None) -> Compute:
        """The entry that the next op belongs to."""
        last = self.log[-1] if len(self.log) > self._step_start else None
        scope = self.stream(), phase, module
        if not isinstance(last, Compute) or (last.stream, last.phase, last.module) != scope:
            last = Compute(*scope)
            self.log.append(last)
        return last

    def wait(self, call: Posted) -> None:
        if not call.is_waited_for:
            call.is_waited_for = True
            self.log.append(Wait(call, self.stream()))

    def record(self, event: Any, stream: Any = None) -> Any:
        if self.is_measuring:
            self._marks[event] = Mark(self.stream(stream))
            self.log.append(self._marks[event])
        return event

    def wait_for(self, event: Any, stream: Any = None) -> None:
        if event in self._marks:
            self.log.append(WaitForMark(self._marks[event], self.stream(stream)))
