"""The pretend job: which ranks must run, and what they get from each other.

A rank stops only to read from others, so a plan starts no rank that it does not need.
"""

import functools
import os
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

from torch_ext._costs.plan import exchange, wire
from torch_ext._costs.plan.events import Event, Group, Meeting, Posted
from torch_ext._costs.plan.exchange import NotYet
from torch_ext._costs.plan.link import Failure, Outcome
from torch_ext._costs.plan.matching import Matcher
from torch_ext._costs.plan.play import Play
from torch_ext._costs.plan.problems import Problem, problems_of
from torch_ext._costs.plan.processes import Start
from torch_ext._costs.plan.values import CircularValue, Lazy, Output, all_of

_MOST_RANKS_AT_A_BARRIER = 64  # Each is a process while it waits.


class Job:
    def __init__(self, ranks: Iterable[int], start: Start, progress: Callable[[int, int], None]) -> None:
        self.outcomes: dict[int, Outcome] = {}
        self._start, self._progress, self._matcher = start, progress, Matcher()
        self._planned = dict.fromkeys(ranks)
        """The ranks that run to their end, and are played. Others run only as far as a value needs."""
        self._finished = 0
        self._logs: dict[int, list[Event]] = defaultdict(list)
        self._calls: dict[int, list[Posted]] = defaultdict(list)
        self._results = functools.cache(self._result_of)
        self._play = Play({}, self._matcher)

        self._links: dict[int, tuple[Connection, wire.Decoder]] = {}
        self._ready = OrderedDict.fromkeys(self._planned)
        self._running: dict[Connection, int] = {}
        self._most_running = 1  # The first rank goes alone: it may download what the others will read.
        self._requests: dict[int, wire.Request] = {}
        """Those that have no answer yet."""
        self._waiting: dict[tuple[Meeting | Posted | None, int | None], list[int]] = {}
        """By what they wait for, and the rank that must do it. That is None for all members, or for any."""
        self._at_barrier: dict[int, Posted] = {}
        self._owed: dict[int, set[Meeting | Posted]] = defaultdict(set)

    def run(self) -> tuple[Play, list[Problem]]:
        self._progress(0, len(self._planned))
        try:
            while self._ready or self._running or self._unblock():
                while self._ready and len(self._running) < self._most_running:
                    self._resume(self._ready.popitem(last=False)[0])
                for connection in wait(list(self._running)) if self._running else ():
                    self._receive(self._running.pop(connection))  # type: ignore[call-overload]
        finally:
            for connection, _ in self._links.values():
                connection.close()
        return self._verdict()

    def _verdict(self) -> tuple[Play, list[Problem]]:
        logs = {
            rank: self.outcomes[rank].log if rank in self.outcomes else self._logs[rank]
            for rank in self._planned
        }
        play = Play(logs, self._matcher)
        play.advance(logs_are_whole=True)
        for outcome in self.outcomes.values():
            for call in outcome.unfinished:
                if call.partner is None and call.is_message:
                    play.open.pop(call, None)
        problems = problems_of(play, self.outcomes.keys())
        if not problems and (stuck := sorted(self._planned.keys() - self.outcomes.keys())):
            rows = (f"rank {rank}: at {self._requests[rank].line}" for rank in stuck)
            message = "\n  ".join(["ranks read values that never arrive", *rows])
            problems = [Problem(kind="deadlock", ranks=tuple(stuck), message=message)]
        return play, problems

    def _resume(self, rank: int) -> None:
        if rank not in self._links:
            self._links[rank] = self._start(rank), wire.Decoder(self._matcher.group)
            self._reply(rank, None)
        elif rank in self._requests:
            self._answer(rank)

    def _reply(self, rank: int, answer: Any) -> None:
        connection, _ = self._links[rank]
        self._running[connection] = rank
        try:
            connection.send_bytes(wire.dumps((rank in self._planned, answer)))
        except OSError:
            raise _died(rank) from None

    def _receive(self, rank: int) -> None:
        connection, decoder = self._links[rank]
        try:
            data = connection.recv_bytes()
        except (EOFError, OSError):
            raise _died(rank) from None
        request = self._requests[rank] = decoder.loads(data)
        for event in request.events:
            self._logs[rank].append(event)
            if isinstance(event, Posted):
                self._post(event)
        self._answer(rank)

    def _post(self, call: Posted) -> None:
        self._calls[call.rank].append(call)
        self._matcher.post(call)
        self._wake(self._waiting.pop((call.meeting or call.partner, call.rank), ()))
        if call.meeting and len(call.meeting.calls) == len(call.group.members):
            self._wake(self._waiting.pop((call.meeting, None), ()))

    def _wake(self, ranks: Iterable[int]) -> None:
        """They go before ranks that have yet to start, so that few are alive at once."""
        for rank in ranks:
            self._ready[rank] = None
            self._ready.move_to_end(rank, last=False)

    def _answer(self, rank: int) -> None:
        request = self._requests[rank]
        try:
            answer = getattr(self, request.kind)(rank, request.subject)
        except NotYet as need:
            self._most_running = len(os.sched_getaffinity(0))
            self._hold(rank, need)
            return
        del self._requests[rank]
        if rank not in self.outcomes:
            self._reply(rank, answer)

    def _hold(self, rank: int, need: NotYet) -> None:
        if need.what is None:
            return
        key = need.what, next(iter(need.ranks)) if len(need.ranks) == 1 else None
        if isinstance(need.what, Posted) and self._matcher.mailbox(need.what).held:
            self._plan_too(need.what.group.members)  # Only the play knows which send can come first.
        if key not in self._waiting:
            for giver in need.ranks:
                if giver not in self._planned and not _has_given(giver, need.what):
                    self._owed[giver].add(need.what)
                    self._wake([giver] if self._is_idle(giver) else [])
        self._waiting.setdefault(key, []).append(rank)

    def _is_idle(self, rank: int) -> bool:
        return rank not in self._links or (rank in self._requests and self._requests[rank].kind == "posted")

    def _plan_too(self, ranks: Iterable[int]) -> bool:
        new = [rank for rank in ranks if rank not in self._planned]
        self._planned.update(dict.fromkeys(new))
        self._finished += sum(rank in self.outcomes for rank in new)
        self._ready.update(dict.fromkeys(filter(self._is_idle, new)))
        return bool(new)

    def _unblock(self) -> bool:
        """When no rank can run. Returns whether there is more to try."""
        if self._at_barrier:
            complete = [rank for rank, call in self._at_barrier.items() if self._all_have_reached(call)]
            for rank in complete or list(self._at_barrier):  # The play will say who is missing.
                del self._at_barrier[rank]
                self._requests[rank].kind = "posted"
                self._ready[rank] = None
            return True
        if recvs := [key for key in self._waiting if isinstance(key[0], Posted)]:
            if len(self._play.logs) < len(self._planned):
                self._play = Play({rank: self._logs[rank] for rank in self._planned}, self._matcher)
            self._play.advance()
            for key in recvs:
                self._wake(self._waiting.pop(key) if key[0].partner else ())  # type: ignore[union-attr]
        is_stuck = not self._ready and not self.outcomes.keys() >= self._planned.keys()
        return self._plan_too(list(self._links)) if is_stuck else bool(self._ready)  # One is to blame.

    def _all_have_reached(self, call: Posted) -> bool:
        assert call.meeting is not None
        return all(rank in call.meeting.calls for rank in self._planned if rank in call.group.members)

    def _result_of(self, output: Output) -> Lazy:
        return exchange.result_of(self._calls[output.rank][output.call], output.tensor)

    # The rest answers requests, and raises NotYet if it cannot.

    def posted(self, rank: int, _: None) -> None:
        """A rank that is not planned goes on only while another waits for it."""
        self._owed[rank] = {what for what in self._owed[rank] if not _has_given(rank, what)}
        if rank not in self._planned and not self._owed[rank]:
            raise NotYet

    def read(self, rank: int, outputs: list[Output]) -> Any:
        call = self._calls[rank][outputs[0].call]
        if len(outputs) > 1 and call.meeting and len(call.meeting.calls) < len(call.group.members):
            raise NotYet(call.meeting, call.group.members)  # Or else it would be woken by each of them.
        try:
            return Lazy(all_of, *outputs).get(self._results)
        except CircularValue:
            raise NotYet from None

    def source(self, rank: int, recv: Posted) -> int:
        return exchange.sender_of(recv).index

    def barrier(self, rank: int, call: Posted) -> None:
        """It really waits, since programs pass files from one side of it to the other."""
        if 1 < len(self._planned) <= _MOST_RANKS_AT_A_BARRIER and not self._all_have_reached(call):
            self._at_barrier[rank] = call
            raise NotYet

    def pipeline(self, rank: int, group: Group) -> None:
        """A stage's time is mostly that of the others."""
        self._plan_too(group.members)

    def write(self, rank: int, subject: tuple[str, str]) -> None:
        getattr(sys, subject[0]).write(subject[1])

    def finish(self, rank: int, outcome: Outcome) -> None:
        for call, cost, phase in outcome.costs:
            call.cost, call.phase = replace(cost, group=call.group.members), phase
        self.outcomes[rank] = outcome
        self._links[rank][0].close()
        self._most_running = len(os.sched_getaffinity(0))
        self._finished += rank in self._planned
        self._progress(self._finished, len(self._planned))

    def fail(self, rank: int, failure: Failure) -> None:
        raise failure.error()


def _has_given(rank: int, what: Meeting | Posted) -> bool:
    return rank in what.calls if isinstance(what, Meeting) else what.partner is not None


def _died(rank: int) -> RuntimeError:
    return RuntimeError(
        f"myext: the process of pretend rank {rank} died. If memory ran out, plan fewer ranks: those that "
        "read each other's values are all alive at once"
    )
