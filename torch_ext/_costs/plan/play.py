"""Plays ranks' logs against each other, as far as they get. Ranks without a log keep nobody waiting."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from torch_ext._costs.plan.events import Event, Group, Meeting, Posted, Wait
from torch_ext._costs.plan.matching import Matcher
from torch_ext._costs.plan.signatures import agree


@dataclass
class Transfer:
    """Calls that have all been reached, so that their data moves."""

    calls: list[Posted]


Order = list[tuple[int, Event] | Transfer]
"""Events with their ranks. Each entry comes after all that it waits for."""


class Play:
    """A collective needs all members, and a send needs its recv: no backend promises to buffer either."""

    def __init__(self, logs: Mapping[int, list[Event]], matcher: Matcher) -> None:
        self.logs, self.matcher = logs, matcher
        self.order: Order = []
        self.open: dict[Posted, int] = {}
        """The calls that are reached but not done, with their index in `order`."""
        self.arrived: dict[Meeting, list[Posted]] = defaultdict(list)
        self._cursors = dict.fromkeys(logs, 0)
        self._present: dict[Group, list[int]] = {}
        self._undecided: dict[Posted, None] = {}
        self._ready: set[int] = set()

    def present(self, group: Group) -> list[int]:
        if group not in self._present:
            self._present[group] = [rank for rank in group.members if rank in self.logs]
        return self._present[group]

    def blocked_in(self, rank: int) -> Posted | None:
        log, cursor = self.logs[rank], self._cursors[rank]
        return event.call if cursor < len(log) and isinstance(event := log[cursor], Wait) else None

    def advance(self, *, logs_are_whole: bool = False) -> None:
        """Goes on from where it stopped, since the logs may have grown."""
        self._ready.update(self.logs)
        while self._ready or self._choose_a_sender(logs_are_whole):
            self._run(self._ready.pop())

    def _run(self, rank: int) -> None:
        log = self.logs[rank]
        while self._cursors[rank] < len(log):
            event = log[self._cursors[rank]]
            if isinstance(event, Wait) and event.call in self.open:
                return
            self._cursors[rank] += 1
            self.order.append((rank, event))
            if isinstance(event, Posted):
                self._reach(event)

    def _reach(self, call: Posted) -> None:
        self.open[call] = len(self.order)
        if call.meeting is None:
            if call.peer is None:
                self._undecided[call] = None
            return self._deliver(call)
        calls = self.arrived[call.meeting]
        calls.append(call)
        if len(calls) == len(self.present(call.group)) and agree(calls):
            self._finish(calls)

    def _deliver(self, call: Posted) -> None:
        if call.peer is not None and call.peer not in self.logs:
            self._finish([call])
        elif (partner := call.partner) and partner in self.open and agree([call, partner]):
            self._finish([call, partner])

    def _finish(self, calls: list[Posted]) -> None:
        self.order.append(Transfer(calls))
        for call in calls:
            del self.open[call]
            self._ready.add(call.rank)

    def _choose_a_sender(self, may_be_absent: bool) -> bool:
        """A recv from any source takes the oldest send, once nothing else can move."""
        for recv in self._undecided:
            mailbox = self.matcher.mailbox(recv)
            sends = [queue[0] for queue in mailbox.sends.values() if queue and queue[0] in self.open]
            senders = [min(sends, key=self.open.__getitem__).rank] if sends else []
            if may_be_absent and not senders:
                senders = [rank for rank in recv.group.members if rank not in self.logs]
            if senders and mailbox.held[0] is recv:
                held = list(mailbox.held)
                mailbox.choose_sender(senders[0])
                del self._undecided[recv]
                for call in held:
                    if call in self.open:
                        self._deliver(call)
                self._ready.add(recv.rank)
                return True
        return False
