"""How the members of a group agree on the one group that succeeds it.

They alternate between a round of votes and an attempt to set up a group of those that voted. A round in which
all hold that group makes it the successor. Any other one discards it, and names the next to try.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from torch_ext._backend.bootstrap.channel import GroupSpec
from torch_ext._backend.bootstrap.rendezvous import Bootstrap
from torch_ext._backend.creator import create_from
from torch_ext._backend.inspection import detector_of
from torch_ext._backend.liveness import launcher
from torch_ext._backend.liveness.stores import Registers, StoreLost, lasting_store
from torch_ext._backend.lookup import find_backend
from torch_ext._backend.network.gloo import connect_all_pairs
from torch_ext._backend.survival import voting
from torch_ext._backend.survival.voting import Entries, Round, Vote
from torch_ext._compat import groups
from torch_ext._text import spell

if TYPE_CHECKING:
    from torch_ext._C import Backend

# Attempts that may fail although nobody is lost, as when a rank is stopped for a while.
_MOST_ATTEMPTS = 3
# If the lists of a shrink_group are wrong, an excluded rank may be about to call it too, and must raise then.
_SECONDS_FOR_THE_EXCLUDED = 2


@dataclass(frozen=True)
class Request:
    """What one rank asks of a shrink."""

    timeout: timedelta | None = None
    """None for the group's."""
    min_ranks: int | None = None
    excluded: Sequence[int] = ()
    """If there are any, the successor must lack these and no others."""
    nccl_options: Any = None
    with_gloo: bool = False
    """Whether the successor needs a gloo backend beside ours."""
    while_waiting: Callable[[float], None] = lambda seconds: None


@dataclass
class Successor:
    """The new group so far. It is kept after an error, so that another call goes on from there."""

    members: list[int]
    """Their ranks in the old group."""
    round: int = 0
    backend: "Backend | None" = None
    gloo: Any = None

    def start_next_round(self, members: list[int]) -> None:
        discarded = self.backend
        self.members, self.round, self.backend, self.gloo = members, self.round + 1, None, None
        if discarded:
            discarded.abort()


_unfinished: dict[str, Successor] = {}
_rejoined: set[str] = set()
"""The tokens of the groups that took this rank in although it had missed a timeout of the one before."""


class Agreement:
    """One rank's part. The old group must stay open meanwhile: through it the others see this rank live."""

    def __init__(self, group: dist.ProcessGroup, backend: "Backend", request: Request) -> None:
        self._group, self._backend, self._request = group, backend, request
        self._rank = backend.rank()
        self._is_default = group is dist.group.WORLD
        self._name = "default" if self._is_default else group.group_name
        try:
            self._group_timeout = backend.options._timeout
        except dist.DistBackendError as error:
            raise self._error(f"this process can no longer use it ({error})") from error
        self._seconds = min((request.timeout or self._group_timeout).total_seconds(), threading.TIMEOUT_MAX)
        self._detector = detector_of(group)
        store = lasting_store(groups.root_store(group), backend._store_file)
        self._registers = Registers(store, backend._token, self._seconds)
        self._next = _unfinished.setdefault(backend._token, Successor(list(range(backend.size()))))

    def reach(self) -> Successor:
        was_late = self._detector.was_given_up_on()
        try:
            # Or a deadlock, or a step that is always too slow, would be retried for ever.
            if was_late and self._backend._token in _rejoined:
                self._round().mark(self._rank, voting.GONE)
                raise self._error(f"the others have given up on {self._spell([self._rank])} twice in a row")
            self._settle()
        except StoreLost as error:
            raise self._error(
                f"its store is out of reach: {error}\n  With tcp:// and plain env://, the store lives in "
                "rank 0 and ends with it. torchrun's store and a file:// store outlive every rank."
            ) from error
        successor = _unfinished.pop(self._backend._token)
        assert successor.backend
        if was_late:
            _rejoined.add(successor.backend._token)
        left_out = self._global(sorted(set(range(self._backend.size())) - set(successor.members)))
        if self._is_default:
            launcher.report_dropped(self._backend._token, left_out, successor.backend._token)
        elif world := find_backend(dist.group.WORLD):  # A rank that lives is still part of the job.
            fates = self._detector.fates()
            ended = [rank for rank in left_out if fates.get(rank) in ("died", "exited")]
            launcher.report_dropped(world._token, ended, None)
        return successor

    def _settle(self) -> None:
        """Every decision rests on a round's entries alone, so all ranks that read them decide alike."""
        successor, attempts, cause = self._next, 0, None
        while self._rank in successor.members:
            entries = self._vote(after_failure=cause is not None)
            votes = voting.votes_in(entries)
            if len(votes) == len(entries) and all(vote.ready for vote in votes.values()):
                return
            try:
                members = voting.next_members(entries, self._backend.size(), self._spell)
            except voting.Refused as refusal:
                successor.start_next_round(successor.members)
                if self._rank in votes or self._was_expected(entries):
                    raise self._error(str(refusal)) from None
                attempts, cause = 0, None  # That was the others' call, which has failed without this rank.
                continue
            successor.start_next_round(members)
            attempts = attempts + 1 if len(members) == len(entries) else 1
            if attempts > _MOST_ATTEMPTS:
                unready = [rank for rank, vote in votes.items() if not vote.ready]
                raise self._error(str(cause or f"the set-up failed on {self._spell(unready)}")) from cause
            if self._rank in members:
                cause = self._set_up()
        raise self._error(
            f"the others have dropped {self._spell([self._rank])}, which was excluded, cut off or too late. "
            "This process is no longer part of the job"
        )

    def _vote(self, after_failure: bool) -> Entries:
        request, members, this_round = self._request, self._next.members, self._round()
        silent = self._detector.unreachable(self._global(members)) if after_failure else ()
        vote = Vote(
            ready=self._next.backend is not None,
            min_ranks=request.min_ranks,
            excluded=list(request.excluded),
            given_up_on=self._detector.was_given_up_on(),
            unreachable=[rank for rank in members if self._detector.members[rank] in silent],
        )
        excluded = set(vote.excluded) if this_round.cast(self._rank, vote) else set()
        # Each rank begins with its successor, so that they do not all probe the same host.
        wanted = sorted(set(members) - excluded, key=lambda rank: (rank <= self._rank, rank))
        this_round.collect(wanted, self._seconds, self._absent, request.while_waiting)
        if unwanted := [rank for rank in members if rank in excluded]:
            lists = [other.excluded for other in voting.votes_in(this_round.read(wanted)).values()]
            seconds = 0 if lists == [vote.excluded] * len(wanted) else _SECONDS_FOR_THE_EXCLUDED
            this_round.collect(unwanted, seconds, self._absent, request.while_waiting, voting.EXCLUDED)
        return this_round.read(members)

    def _was_expected(self, entries: Entries) -> bool:
        """Whether this rank was excluded from a shrink_group in which some counted on it."""
        lists = [vote.excluded for vote in voting.votes_in(entries).values()]
        is_excluded = entries[self._rank] == voting.EXCLUDED
        return is_excluded and bool(self._request.excluded) and any(self._rank not in each for each in lists)

    def _set_up(self) -> Exception | None:
        """Makes all that needs other ranks, so that nothing fails after the commit. Returns any error."""
        successor, this_round, old = self._next, self._round(), self._backend
        members, deadline = successor.members, time.monotonic() + self._seconds

        def absence(rank: int) -> str | None:
            if self._absent([members[rank]], 1):
                return "died or exited"
            if time.monotonic() > deadline:
                return f"did not arrive within the timeout of {self._seconds:g} s"
            return "gave up" if this_round.has_given_up(members[rank]) else None

        def spec(part: str) -> GroupSpec:
            return GroupSpec(
                store=dist.PrefixStore(f"attempt/{this_round.number}/{part}", self._registers.store),
                name=self._name,
                rank=members.index(self._rank),
                global_ranks=range(len(members)) if self._is_default else self._global(members),
                timeout=self._group_timeout,
                absence=absence,
            )

        try:
            if self._request.with_gloo:
                with Bootstrap(spec("gloo")) as bootstrap:
                    successor.gloo = connect_all_pairs(bootstrap, threads=2)[0]
                    bootstrap.channel.finish()
            candidate = create_from(spec("myext"), self._request.nccl_options or old._nccl_options())
            candidate._aliases = old._aliases
            if device := self._group.bound_device_id:
                candidate.eager_connect_single_device(device)
        except (RuntimeError, OSError) as error:
            return error
        successor.backend = candidate
        return None

    def _absent(self, ranks: Sequence[int], probed: int) -> dict[int, bool]:
        found, members = self._detector.absent(self._global(ranks), probed), self._detector.members
        return {rank: found[members[rank]] for rank in ranks if members[rank] in found}

    def _round(self) -> Round:
        return Round(self._registers, self._next.round)

    def _global(self, ranks: Sequence[int]) -> list[int]:
        return [self._detector.members[rank] for rank in ranks]

    def _spell(self, ranks: Sequence[int]) -> str:
        return spell(self._global(ranks))

    def _error(self, reason: str) -> dist.DistBackendError:
        return dist.DistBackendError(f'myext: could not shrink group "{self._name}": {reason}')
