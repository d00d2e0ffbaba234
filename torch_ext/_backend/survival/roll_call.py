"""One round of the agreement: a key for each rank, which can be written only once.

The rank writes its answer there, unless another has first written that it is gone. So everybody who reads the
round reads the same, however wrong anybody's suspicions are.
"""

import bisect
import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch_ext._backend.survival.stores import Registers

_GONE = "null"


@dataclass(frozen=True)
class Answer:
    """It travels as JSON."""

    ready: bool
    """Whether the rank holds the new group that the previous round called for."""
    min_ranks: int
    excluded: list[int]
    unreachable: list[int]
    """After a set-up that has failed on this rank: the members that the network does not let it reach."""


class RollCall:
    def __init__(self, registers: Registers, number: int, ranks: Sequence[int]) -> None:
        self._registers = registers
        self.number = number
        self.ranks = ranks

    def answer(self, rank: int, answer: Answer) -> bool:
        """Returns False if the rank has been struck off."""
        return self._registers.write_once(self._key(rank), json.dumps(vars(answer))) != _GONE

    def strike_off(self, ranks: Iterable[int]) -> None:
        """Leaves those that have answered as they are."""
        for rank in ranks:
            self._registers.write_once(self._key(rank), _GONE)

    def is_unready(self, rank: int) -> bool:
        """Whether the rank is known to have given up on the group that this round is about."""
        if not self._registers.are_written([self._key(rank)]):
            return False
        answer = self._read([rank]).get(rank)
        return not (answer and answer.ready)

    def complete(
        self,
        own_rank: int,
        seconds: float,
        gone: Callable[[Sequence[int]], set[int]],
        while_waiting: Callable[[float], None],
    ) -> dict[int, Answer]:
        """Returns the answers of the ranks that are not gone. Those that take too long count as gone."""
        # Each rank begins with its successor, so that they do not all probe the same host.
        awaited = sorted(self.ranks, key=lambda rank: (rank <= own_rank, rank))
        start = time.monotonic()
        while awaited := awaited[self._count_leading_answers(awaited) :]:
            waited = time.monotonic() - start
            lost = set(awaited) if waited > seconds else gone(awaited)
            self.strike_off(lost)
            awaited = [rank for rank in awaited if rank not in lost]
            if not lost:
                while_waiting(waited)
                time.sleep(min(waited / 8 + 2e-4, 0.05))
        return self._read(self.ranks)

    def _count_leading_answers(self, ranks: Sequence[int]) -> int:
        keys = [self._key(rank) for rank in ranks]
        if self._registers.are_written(keys):
            return len(keys)
        return bisect.bisect(
            range(len(keys) - 1), False, key=lambda last: not self._registers.are_written(keys[: last + 1])
        )

    def _read(self, ranks: Sequence[int]) -> dict[int, Answer]:
        texts = zip(ranks, self._registers.read([self._key(rank) for rank in ranks]), strict=True)
        return {rank: Answer(**json.loads(text)) for rank, text in texts if text != _GONE}

    def _key(self, rank: int) -> str:
        return f"roll/{self.number}/{rank}"
