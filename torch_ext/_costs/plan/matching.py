"""Pairs the calls of ranks as they are logged, whatever the order in which the ranks run."""

from collections import Counter, defaultdict, deque

from torch_ext._costs.plan.events import Group, Meeting, Posted


class Mailbox:
    """One rank's messages of one group and tag. Those from the same sender pair up in order."""

    def __init__(self) -> None:
        self.sends: dict[int, deque[Posted]] = defaultdict(deque)
        self._recvs: dict[int, deque[Posted]] = defaultdict(deque)
        self.held: deque[Posted] = deque()
        """A recv from any source whose sender is not chosen yet, and those behind it."""

    def post(self, call: Posted) -> None:
        if call.kind == "send":
            self.sends[call.rank].append(call)
            self._pair(call.rank)
        else:
            self.held.append(call)
            self._release()

    def choose_sender(self, rank: int) -> None:
        self.held[0].peer = rank
        self._release()

    def _release(self) -> None:
        while self.held and (sender := self.held[0].peer) is not None:
            self._recvs[sender].append(self.held.popleft())
            self._pair(sender)

    def _pair(self, sender: int) -> None:
        if self.sends[sender] and self._recvs[sender]:
            send, recv = self.sends[sender].popleft(), self._recvs[sender].popleft()
            send.partner, recv.partner = recv, send


class Matcher:
    def __init__(self) -> None:
        self.groups: dict[tuple[str, tuple[int, ...]], Group] = {}
        self._mailboxes: dict[tuple[Group, int | None, int], Mailbox] = defaultdict(Mailbox)
        self._made: Counter[tuple[Group, int]] = Counter()

    def group(self, name: str, members: tuple[int, ...], label: str) -> Group:
        return self.groups.setdefault((name, members), Group(name, members, label))

    def mailbox(self, call: Posted) -> Mailbox:
        return self._mailboxes[call.group, call.peer if call.kind == "send" else call.rank, call.tag]

    def post(self, call: Posted) -> None:
        if call.is_message:
            return self.mailbox(call).post(call)
        meetings, number = call.group.meetings, self._made[call.group, call.rank]
        self._made[call.group, call.rank] += 1
        if number == len(meetings):
            meetings.append(Meeting())
        call.meeting = meetings[number]
        call.meeting.calls[call.rank] = call
