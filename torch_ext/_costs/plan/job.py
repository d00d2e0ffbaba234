"""The pretend job: which ranks must run, and what they get from each other."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_ext._costs.plan.events import Event, Posted
from torch_ext._costs.plan.matching import Matcher
from torch_ext._costs.plan.places import current_place
from torch_ext._costs.plan.play import Play
from torch_ext._costs.plan.problems import Problem, problems_of
from torch_ext._costs.plan.signatures import agree, fits
from torch_ext._costs.plan.turns import Turns
from torch_ext._costs.plan.values import CircularValue, Lazy, Steps, derived
from torch_ext._graphs.calls.call import Call

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Job:
    def __init__(self, world_size: int, ranks: Iterable[int], body: Callable[[int], None]) -> None:
        self.world_size, self.turns, self.matcher = world_size, Turns(body), Matcher()
        self.everyone = self.matcher.group("default", tuple(range(world_size)), "default")
        self.logs: dict[int, list[Event]] = defaultdict(list)
        self.finished: set[int] = set()
        self.enlisted = dict.fromkeys(ranks)
        """The ranks that run to their end, and are played. Others run only as far as a value needs."""
        self._waiting_at: dict[int, str] = {}
        self._play = Play({}, self.matcher)

    def run(self, progress: Callable[[int, int], None]) -> tuple[Play, list[Problem]]:
        progress(0, len(self.enlisted))
        has_run = True
        while has_run:
            has_run = False
            for rank in list(self.enlisted):
                if self.turns.run(rank):
                    has_run = True
                    progress(len(self.finished & self.enlisted.keys()), len(self.enlisted))
            if not has_run and not self.finished >= self.enlisted.keys():
                has_run = self.enlist(self.turns.started)  # One of them is to blame.
        play = self._played(logs_are_whole=True)
        problems = problems_of(play, self.finished)
        if not problems and (stuck := sorted(self.enlisted.keys() - self.finished)):
            rows = (f"rank {rank}: at {self._waiting_at[rank]}" for rank in stuck)
            message = "\n  ".join(["ranks read values that never arrive", *rows])
            problems = [Problem(kind="deadlock", ranks=tuple(stuck), message=message)]
        return play, problems

    def enlist(self, ranks: Iterable[int]) -> bool:
        before = len(self.enlisted)
        self.enlisted.update(dict.fromkeys(ranks))
        return len(self.enlisted) > before

    def _played(self, *, logs_are_whole: bool = False) -> Play:
        if len(self._play.logs) < len(self.enlisted):
            self._play = Play({rank: self.logs[rank] for rank in self.enlisted}, self.matcher)
        self._play.advance(logs_are_whole=logs_are_whole)
        return self._play

    def post(self, call: Posted) -> None:
        self.logs[call.rank].append(call)
        self.matcher.post(call)
        if call.rank not in self.enlisted:
            self.turns.pause_if_done_serving()

    def read(self, rank: int, value: Lazy | None) -> Any:
        """None if it is unknown. Other ranks may have to run first, and may never give it."""
        self._waiting_at[rank] = current_place()
        try:
            return value and value.get()
        except CircularValue:
            self._get_stuck()

    def _get_stuck(self) -> NoReturn:
        """The play will say why."""
        while True:
            self.turns.wait((), lambda: False)

    def source_of(self, recv: Posted) -> int:
        """The sender's place in the group."""
        self._waiting_at[recv.rank] = recv.place
        return self._sender(recv).index if recv.peer is None else recv.group.members.index(recv.peer)

    def _sender(self, recv: Posted) -> Posted:
        def is_paired() -> bool:
            if recv.partner is None and mailbox.held:
                self._played()  # Only the play knows which send can come first.
            return recv.partner is not None

        mailbox = self.matcher.mailbox(recv)
        if recv.peer is None or (recv.partner is None and mailbox.held):
            self.enlist(recv.group.members)
            self.turns.wait(self.enlisted, is_paired)
        else:
            self.turns.wait([recv.peer], is_paired)
        if recv.partner is None or not agree([recv, recv.partner]):
            self._get_stuck()
        return recv.partner

    def _call_of(self, rank: int, own: Posted) -> Posted:
        assert own.meeting is not None
        calls = own.meeting.calls
        if rank not in calls:
            self.turns.wait([rank], lambda: rank in calls)
        if calls[rank].signature.common != own.signature.common or not fits(calls[rank], own):
            self._get_stuck()
        return calls[rank]

    def results(self, own: Posted, call: Call) -> list[Lazy | None]:
        """The value of each of the call's outputs. These must not keep its tensors alive."""
        form, outputs, root, op = call.form, range(len(call.outputs)), call.root, call.reduce_op
        members, me = own.group.members, own.index

        def from_one(member: int, place: int) -> Lazy:
            def steps() -> Steps:
                giver = self._call_of(members[member], own)
                return (yield _part(giver, place, len(members)) if is_split else giver.values[place])

            return Lazy(steps)

        def from_all(combine: Callable[[list[Tensor]], Tensor], place: int) -> Lazy:
            parts: list[Tensor] = []  # Shared by the ranks that read it while it is incomplete.

            def steps() -> Steps:
                while (member := len(parts)) < len(members):
                    if (part := (yield from_one(member, place))) is None:
                        return None
                    if member == len(parts):
                        parts.append(part.flatten())
                return combine(parts)

            return Lazy(steps)

        def receive() -> Steps:
            return (yield self._sender(own).values[0])

        is_split = form.kind in ("scatter", "reduce_scatter", "all_to_all")
        reduce = functools.partial(_reduce, op)
        if form.kind == "recv":
            return [Lazy(receive)]
        if (form.kind, me == root) in (("broadcast", True), ("reduce", False)):
            return list(own.values)
        if form.kind in ("broadcast", "scatter"):
            return [from_one(root, me if is_split else 0)]
        # Peers that run the same code know no more than this rank, and need not run to say so.
        if not all(own.values) or op not in _COMBINE or form.name == "reduce_scatter_single_coalesced":
            return [None for _ in outputs]
        if form.kind in ("all_reduce", "reduce"):
            assert own.meeting is not None
            return [own.meeting.sums.setdefault(place, from_all(reduce, place)) for place in outputs]
        if form.kind == "reduce_scatter":
            return [from_all(reduce, me)]
        if "single" in form.name:
            is_written = form.kind != "gather" or me == root
            return [from_all(torch.cat, me if is_split else at) if is_written else None for at in outputs]
        each = len(call.inputs)
        return [from_one(at, me) if is_split else from_one(*divmod(at, each)) for at in outputs]


def _part(giver: Posted, member: int, size: int) -> Lazy | None:
    """What `giver` has for `member`, in a list of tensors or in one."""
    if len(giver.values) == size:
        return giver.values[member]
    if giver.splits:
        return derived(lambda whole: whole.split(list(giver.splits))[member], giver.values[0])
    return derived(lambda whole: whole.reshape(size, whole.numel() // size)[member], giver.values[0])


def _reduce(op: str, parts: list[Tensor]) -> Tensor:
    total = functools.reduce(_COMBINE[op], parts)
    if op != "AVG":
        return total
    return total.div(len(parts), rounding_mode=None if total.is_floating_point() else "trunc")
