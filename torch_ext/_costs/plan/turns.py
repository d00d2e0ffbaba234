"""Runs each pretend rank on a thread of its own, one at a time. A rank stops only to wait for another."""

import contextvars
import random
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_ext._compat.dispatch import outside_all_modes
from torch_ext._costs.plan.training import RANK_GLOBALS
from torch_ext._costs.pretend.wrappers.dtensor import clear_caches


class Abandoned(BaseException):
    """Unwinds a rank that has no more to do."""


class _Globals:
    """What ranks share here, and would not as processes."""

    def __init__(self) -> None:
        numpy = sys.modules.get("numpy")
        with outside_all_modes():
            self._setters: list[tuple[Callable[[Any], Any], Any]] = [
                (torch.set_rng_state, torch.get_rng_state()),
                (torch.set_default_dtype, torch.get_default_dtype()),
                (random.setstate, random.getstate()),
                *([(numpy.random.set_state, numpy.random.get_state())] if numpy else []),
            ]
            if torch.cuda.is_initialized():  # torch.manual_seed reaches it too.
                self._setters.append((torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        self._variables = [(module, name, getattr(module, name)) for module, name in RANK_GLOBALS]

    def restore(self) -> None:
        with outside_all_modes():
            for setter, value in self._setters:
                setter(value)
        for variable in self._variables:
            setattr(*variable)
        clear_caches()


@dataclass
class _Need:
    ranks: Collection[int]
    """Those that could meet it."""
    is_met: Callable[[], bool]


@dataclass
class _Thread:
    thread: threading.Thread
    globals: _Globals
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    need: _Need | None = None
    has_ended: bool = False


class Turns:
    def __init__(self, body: Callable[[int], None]) -> None:
        self._body = body
        self._callers_globals = _Globals()
        self._threads: dict[int, _Thread] = {}
        self._returned = threading.Semaphore(0)
        self._running: _Thread | None = None
        self._serving: _Need | None = None
        self._error: BaseException | None = None
        self._is_closing = False

    @property
    def started(self) -> list[int]:
        return list(self._threads)

    def run(self, goal: int) -> bool:
        """Runs `goal`, and those that it waits for, as far as they can go. Returns whether any ran."""
        has_run = False
        while found := self._runnable(goal):
            rank, self._serving = found
            self._give_turn(self._threads.get(rank) or self._start(rank))
            if self._error:
                raise self._error
            has_run = True
        return has_run

    def _runnable(self, goal: int) -> tuple[int, _Need | None] | None:
        stack: list[tuple[int, _Need | None]] = [(goal, None)]
        seen = {goal}
        while stack:
            rank, serving = stack.pop()
            thread = self._threads.get(rank)
            if thread and thread.has_ended:
                continue
            if thread is None or thread.need is None or thread.need.is_met():
                return rank, serving
            stack += [(other, thread.need) for other in thread.need.ranks if other not in seen]
            seen.update(thread.need.ranks)
        return None

    def _start(self, rank: int) -> _Thread:
        def main() -> None:
            try:
                own.turn.acquire()
                self.check()
                self._body(rank)
            except BaseException as error:
                self._error = self._error or error
            own.has_ended = True
            self._returned.release()

        run = contextvars.copy_context().run
        thread = threading.Thread(target=run, args=(main,), name=f"myext plan, rank {rank}", daemon=True)
        own = _Thread(thread, self._callers_globals)
        thread.start()
        self._threads[rank] = own
        return own

    def _give_turn(self, thread: _Thread) -> None:
        thread.globals.restore()
        self._running = thread
        thread.turn.release()
        self._returned.acquire()
        self._running = None
        thread.globals = self._callers_globals if thread.has_ended else _Globals()

    def close(self) -> None:
        self._is_closing = True
        if self._running:  # The caller was interrupted, and this rank stops at its next op.
            self._returned.acquire()
        for thread in self._threads.values():
            if not thread.has_ended:
                self._give_turn(thread)
            thread.thread.join()
        self._callers_globals.restore()

    # The rest is for the running rank.

    def check(self) -> None:
        if self._is_closing:
            raise Abandoned

    def wait(self, ranks: Collection[int], is_met: Callable[[], bool]) -> None:
        if not is_met():
            self._pause(_Need(ranks, is_met))

    def pause_if_done_serving(self) -> None:
        if self._serving and self._serving.is_met():
            self._pause(None)

    def _pause(self, need: _Need | None) -> None:
        self.check()
        own = self._running
        assert own is not None
        own.need = need
        self._returned.release()
        own.turn.acquire()
        own.need = None
        self.check()
