"""How the members of a group agree on the one group that succeeds it.

They alternate between a roll call and an attempt to set up a group of those that answered. A roll call in
which all hold that group makes it the successor. Any other one discards it, and names the next to try.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from torch_ext._backend import torch_options as backends
from torch_ext._backend.bootstrap.channel import GroupSpec
from torch_ext._backend.creator import _create
from torch_ext._backend.inspection import witness_of
from torch_ext._backend.survival import launcher
from torch_ext._backend.survival.roll_call import Answer, RollCall
from torch_ext._backend.survival.stores import Registers, StoreLost
from torch_ext._compat import groups
from torch_ext._text import spell

if TYPE_CHECKING:
    from torch_ext._C import Backend

# Attempts that may fail although nobody is lost, as when a rank is stopped for a while.
_MOST_ATTEMPTS = 3


@dataclass(frozen=True)
class Request:
    """What one rank asks of a shrink."""

    timeout: timedelta | None = None
    """None for the group's."""
    min_ranks: int = 1
    excluded: Sequence[int] = ()
    """If there are any, the successor must lack these and no others."""
    nccl_options: Any = None
    while_waiting: Callable[[float], None] = lambda seconds: None


@dataclass
class _Progress:
    """Kept after an error, so that another call goes on from there."""

    members: list[int]
    round: int = 0
    candidate: "Backend | None" = None


_unfinished: dict[str, _Progress] = {}


def one_side_of_a_cut(answers: dict[int, Answer]) -> dict[int, Answer]:
    """The ranks that all reach each other. Those that reach the most come first, and then the lowest."""
    apart = {rank: set(answer.unreachable) for rank, answer in answers.items()}
    for rank, answer in answers.items():
        for other in answer.unreachable:
            apart[other].add(rank)
    side: set[int] = set()
    for rank in sorted(answers, key=lambda rank: len(apart[rank])):
        if apart[rank].isdisjoint(side):
            side.add(rank)
    return {rank: answer for rank, answer in answers.items() if rank in side}


class Agreement:
    """One rank's part. The old group must stay open meanwhile: through it the others see this rank live."""

    def __init__(self, group: dist.ProcessGroup, backend: "Backend", request: Request) -> None:
        self._group, self._backend, self._request = group, backend, request
        self._rank = backend.rank()
        self._is_default = group is dist.group.WORLD
        self._name = "default" if self._is_default else group.group_name
        try:
            self._group_timeout = backends.timeout_of(backend.options)
        except dist.DistBackendError as error:
            raise self._error(f"this process can no longer use it ({error})") from error
        self._seconds = min((request.timeout or self._group_timeout).total_seconds(), threading.TIMEOUT_MAX)
        self._witness = witness_of(group)
        self._registers = Registers(groups.root_store(group), backend._token(), self._seconds)
        self._progress = _unfinished.setdefault(backend._token(), _Progress(list(range(backend.size()))))

    def reach(self) -> tuple["Backend", list[int]]:
        """Returns the successor, and its members' ranks in the old group."""
        try:
            successor = self._settle()
        except StoreLost as error:
            raise self._error(
                f"its store is out of reach: {error}\n  With tcp:// and plain env://, the store lives in "
                "rank 0 and ends with it. torchrun's store and a file:// store outlive every rank."
            ) from error
        del _unfinished[self._backend._token()]
        if self._is_default:
            launcher.report_shrink()
        return successor, self._progress.members

    def _settle(self) -> "Backend":
        progress, attempts, cause = self._progress, 0, None
        while True:
            answers = self._call_the_roll(self._witness.unreachable(progress.members) if cause else [])
            if len(answers) == len(progress.members):
                if all(answer.ready for answer in answers.values()):
                    assert progress.candidate
                    return progress.candidate
                answers = one_side_of_a_cut(answers)
            attempts = attempts + 1 if len(answers) == len(progress.members) else 1
            self._advance(list(answers))
            self._check_terms(answers)
            if attempts > _MOST_ATTEMPTS:
                unready = [rank for rank, answer in answers.items() if not answer.ready]
                raise self._error(str(cause or f"the set-up failed on {self._spell(unready)}")) from cause
            try:
                progress.candidate, cause = self._set_up(), None
            except (RuntimeError, OSError) as error:
                cause = error

    def _call_the_roll(self, unreachable: list[int]) -> dict[int, Answer]:
        request, roll, is_ready = self._request, self._roll(), self._progress.candidate is not None
        answer = Answer(is_ready, request.min_ranks, list(request.excluded), unreachable)
        if self._rank not in roll.ranks or not roll.answer(self._rank, answer):
            self._advance([])
        roll.strike_off(set(request.excluded).intersection(roll.ranks))
        return roll.complete(self._rank, self._seconds, self._witness.gone, request.while_waiting)

    def _advance(self, members: list[int]) -> None:
        """Ends a round that has not committed. Raises if this rank has no part in the next."""
        progress, discarded = self._progress, self._progress.candidate
        progress.members, progress.round, progress.candidate = members, progress.round + 1, None
        if discarded:
            discarded.abort()
        if self._rank not in members:
            raise self._error(
                f"the others have dropped {self._spell([self._rank])}, which was excluded, cut off or too "
                "late. This process is no longer part of the job"
            )

    def _check_terms(self, answers: dict[int, Answer]) -> None:
        """It reads only the answers, so all ranks raise or none does."""
        excluded = {tuple(answer.excluded) for answer in answers.values()}
        if len(excluded) > 1:
            lists = "; ".join(f"{self._spell([rank])}: {answer.excluded}" for rank, answer in answers.items())
            raise self._error(f"the ranks disagree on whom to exclude ({lists})")
        unwanted = set(excluded.pop())
        if unwanted and (lost := set(range(self._backend.size())) - unwanted - answers.keys()):
            raise self._error(
                f"it has also lost {self._spell(sorted(lost))}. Call shrink_group again with "
                f"{sorted(unwanted | lost)}, or use torch_ext.shrink()"
            )
        if len(answers) < (least := max(answer.min_ranks for answer in answers.values())):
            raise self._error(f"only {self._spell(list(answers))} would go on, but min_ranks is {least}")

    def _set_up(self) -> "Backend":
        members, roll, old = self._progress.members, self._roll(), self._backend
        deadline = time.monotonic() + self._seconds

        def absence(rank: int) -> str | None:
            member = members[rank]
            if self._witness.gone([member]):
                return "died or exited"
            if time.monotonic() > deadline:
                return f"did not arrive within the timeout of {self._seconds:g} s"
            return "gave up" if roll.is_unready(member) else None

        spec = GroupSpec(
            store=dist.PrefixStore(f"attempt/{roll.number}", self._registers.store),
            name=self._name,
            rank=members.index(self._rank),
            global_ranks=range(len(members)) if self._is_default else self._global(members),
            timeout=self._group_timeout,
            absence=absence,
        )
        candidate = _create(spec, self._request.nccl_options or old._nccl_options())
        candidate._aliases = old._aliases
        if device := self._group.bound_device_id:
            candidate.eager_connect_single_device(device)
        return candidate

    def _roll(self) -> RollCall:
        return RollCall(self._registers, self._progress.round, self._progress.members)

    def _global(self, ranks: Sequence[int]) -> list[int]:
        return [self._witness.global_ranks[rank] for rank in ranks]

    def _spell(self, ranks: Sequence[int]) -> str:
        return spell(self._global(ranks))

    def _error(self, reason: str) -> dist.DistBackendError:
        return dist.DistBackendError(f'myext: could not shrink group "{self._name}": {reason}')
