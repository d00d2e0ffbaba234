"""One round of the agreement: a key for each rank, which can be written only once.

The rank writes its vote there, unless another has first marked it absent. So everybody who reads the round
reads the same, however wrong anybody's suspicions are, and comes to the same verdict.
"""

import bisect
import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch_ext._backend.liveness.stores import Registers
from torch_ext._backend.waiting import pause_after

# The marks. Only a rank that is gone is known not to be alive.
GONE, LATE, EXCLUDED = "gone", "late", "excluded"


@dataclass(frozen=True)
class Vote:
    """It travels as JSON."""

    ready: bool = False
    """Whether the rank holds the new group that the previous round called for."""
    min_ranks: int | None = None
    excluded: list[int] = field(default_factory=list)
    given_up_on: bool = False
    """Whether a timeout has blamed the rank."""
    unreachable: list[int] = field(default_factory=list)
    """After a set-up that has failed on this rank: the members that the network does not let it reach."""


Entries = Mapping[int, Vote | str]


class Round:
    def __init__(self, registers: Registers, number: int) -> None:
        self._registers = registers
        self.number = number

    def cast(self, rank: int, vote: Vote) -> bool:
        """Returns False if the rank has been marked absent."""
        return self._registers.write_once(self._key(rank), json.dumps(vars(vote))).startswith("{")

    def mark(self, rank: int, mark: str) -> None:
        """Does nothing if the rank has an entry."""
        self._registers.write_once(self._key(rank), mark)

    def has_given_up(self, rank: int) -> bool:
        """Whether the rank is known not to hold the group that this round is about."""
        if not self._registers.are_written([self._key(rank)]):
            return False
        entry = self.read([rank])[rank]
        return not (isinstance(entry, Vote) and entry.ready)

    def collect(
        self,
        ranks: Sequence[int],
        seconds: float,
        absent: Callable[[Sequence[int], int], Mapping[int, bool]],
        while_waiting: Callable[[float], None],
        otherwise: str = LATE,
    ) -> None:
        """Returns once each of the ranks has an entry. After `seconds`, it marks the rest as `otherwise`.

        `absent` is as `FailureDetector.absent`.
        """
        awaited, start = ranks, time.monotonic()
        while awaited := awaited[self._count_leading_entries(awaited) :]:
            waited = time.monotonic() - start
            marks = dict.fromkeys(awaited, otherwise) if waited >= seconds else {}
            for rank, is_proven in absent(awaited, len(marks) or 1).items():
                marks[rank] = GONE if is_proven else otherwise
            for rank, mark in marks.items():
                self.mark(rank, mark)
            awaited = [rank for rank in awaited if rank not in marks]
            if not marks:
                while_waiting(waited)
                time.sleep(pause_after(waited))

    def read(self, ranks: Sequence[int]) -> Entries:
        texts = zip(ranks, self._registers.read([self._key(rank) for rank in ranks]), strict=True)
        return {rank: Vote(**json.loads(text)) if text.startswith("{") else text for rank, text in texts}

    def _count_leading_entries(self, ranks: Sequence[int]) -> int:
        keys = [self._key(rank) for rank in ranks]
        if not keys or self._registers.are_written(keys):
            return len(keys)
        return bisect.bisect(
            range(len(keys) - 1), False, key=lambda last: not self._registers.are_written(keys[: last + 1])
        )

    def _key(self, rank: int) -> str:
        return f"round/{self.number}/{rank}"


class Refused(Exception):
    """The round is void: it drops nobody."""


def votes_in(entries: Entries) -> dict[int, Vote]:
    return {rank: entry for rank, entry in entries.items() if isinstance(entry, Vote)}


def next_members(entries: Entries, size: int, spell: Callable[[Sequence[int]], str]) -> list[int]:
    """Who goes on after a round that has not committed, of an old group of `size`. Or it raises `Refused`."""
    votes = votes_in(entries)
    lists = {tuple(vote.excluded) for vote in votes.values()}
    if len(lists) > 1:
        listed = "; ".join(f"{spell([rank])}: {vote.excluded}" for rank, vote in votes.items())
        raise Refused(f"the ranks disagree on whom to exclude ({listed})")
    # A rank that is lost is the likelier cause of a failed set-up.
    members = _one_side_of_a_cut(votes) if len(votes) == len(entries) else list(votes)
    excluded = set(lists.pop())
    if excluded and (lost := set(range(size)) - excluded - set(members)):
        raise Refused(
            f"it has also lost {spell(sorted(lost))}. Call shrink_group again with "
            f"{sorted(excluded | lost)}, or use torch_ext.shrink()"
        )
    if len(members) < len(entries) and all(votes[rank].given_up_on for rank in members):
        raise Refused(
            f"the others have given up on {spell(members)} at a timeout, and no rank that was late goes on "
            "without them"
        )
    demands = [vote.min_ranks for vote in votes.values()]
    if len(members) < (least := max(filter(None, demands), default=1)):
        raise Refused(f"only {spell(members)} would go on, but min_ranks is {least}")
    dropped = entries.keys() - members - excluded
    if None in demands and len(members) < len(alive := [r for r in sorted(dropped) if entries[r] != GONE]):
        raise Refused(
            f"only {spell(members)} would go on, without {spell(alive)}, which may be alive. It takes half "
            "of those that may be alive to drop the rest, unless min_ranks is given"
        )
    return members


def _one_side_of_a_cut(votes: Mapping[int, Vote]) -> list[int]:
    """The ranks that all reach each other. Those that reach the most come first, and then the lowest."""
    apart = {rank: set(vote.unreachable) for rank, vote in votes.items()}
    for rank, vote in votes.items():
        for other in vote.unreachable:
            apart[other].add(rank)
    side: set[int] = set()
    for rank in sorted(votes, key=lambda rank: len(apart[rank])):
        if apart[rank].isdisjoint(side):
            side.add(rank)
    return sorted(side)
