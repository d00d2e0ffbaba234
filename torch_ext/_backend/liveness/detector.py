"""Gathers the evidence that ranks are lost: locks on this host, the failures of groups, and lifelines."""

import contextlib
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch.distributed as dist

from torch_ext._backend.liveness import lifeline

if TYPE_CHECKING:
    from torch_ext._C import Backend

_SECONDS_TO_END = 1
_GONE = ("died", "exited", "destroyed")
# What one group's failure says of a rank's whole process, and so holds in the other groups too.
_OF_THE_PROCESS = ("died", "exited", "late", "shrinking")


class FailureDetector:
    """What this process can tell of the members of one group. All ranks here are global ones."""

    def __init__(self, backend: "Backend", world: "Backend | None", others: Sequence["Backend"]) -> None:
        """`world` and `others` are the groups that have the same global ranks as this one."""
        self._backend, self._others = backend, others
        self.members = list(backend.options.global_ranks_in_group)
        self._own = self.members[backend.rank()]
        self._on_this_host = next(set(ranks) for _, ranks in backend._hosts() if self._own in ranks)
        self._lifelines = dict(enumerate((world or backend)._lifelines))

    def fates(self) -> dict[int, str]:
        """Why each member that is known to be lost is so. It communicates with nobody."""
        departures = self._backend._departures()
        reports = [*(self._backend._blamed() or {}).items()]
        for other in self._others:
            with contextlib.suppress(dist.DistBackendError):  # It was aborted.
                heard = [*(other._blamed() or {}).items(), *other._departures().items()]
                reports += [(rank, fate) for rank, fate in heard if fate in _OF_THE_PROCESS]
        members, fates = set(self.members), dict(departures)
        # The strongest report counts. On this host, only the lock says that a rank is gone.
        for rank, fate in sorted(reports, key=lambda report: (report[1] not in _GONE, report[1] != "late")):
            if rank in members and not (fate in _GONE and rank in self._on_this_host):
                fates.setdefault(rank, fate)
        return fates

    def failed_and_lost_ranks(self, has_other_backends: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The fields of `GroupInfo`. Of the failures of `has_other_backends` this one hears nothing."""
        fates = self.fates()
        if dead := {rank for rank, fate in fates.items() if fate == "died"}:
            # A failure names one death, but a host's ranks tend to die together.
            unsure = [rank for rank in self.members if fates.get(rank) not in ("exited", "destroyed")]
            deadline = time.monotonic() + _SECONDS_TO_END
            # The kernel closes a dying process's sockets one by one, so its lifeline may still answer.
            while any(self._probe(dead).values()) and time.monotonic() < deadline:
                time.sleep(0.005)
            found = self._probe(unsure)
            dead = {rank for rank in unsure if not found.get(rank, rank not in dead)}
        lost = set(dead)
        if self._backend._blamed() == {}:  # A mismatch, after which ranks leave but none is to be dropped.
            lost.clear()
        elif has_other_backends or any(map(_has_lost_ranks, [self._backend, *self._others])):
            lost.update(rank for rank, fate in fates.items() if (rank, fate) != (self._own, "gave up"))
        return tuple(sorted(dead)), tuple(sorted(lost))

    def was_given_up_on(self) -> bool:
        """Whether a timeout has blamed this rank."""
        return self.fates().get(self._own) == "late"

    def absent(self, ranks: Sequence[int], probed: int) -> dict[int, bool]:
        """Those of `ranks` that seem to be gone, and whether that is proven. It probes the first `probed`.

        A connection also breaks when the network is cut, or when the peer hangs up on a rank that is stopped.
        So a lifeline has the last word.
        """
        fates = self.fates()
        absent = {
            rank: fates[rank] != "died" or rank in self._on_this_host
            for rank in ranks
            if fates.get(rank) in _GONE
        }
        for rank, is_there in self._probe({*ranks[:probed], *absent}).items():
            if is_there:
                absent.pop(rank, None)
            else:
                absent[rank] = True
        return absent

    def unreachable(self, ranks: Iterable[int]) -> set[int]:
        """Those of `ranks` whose hosts do not answer."""
        lifelines = self._lifelines_of(ranks)
        return lifelines.keys() - lifeline.probe(lifelines, tries=5).keys()

    def _probe(self, ranks: Iterable[int]) -> dict[int, bool]:
        return lifeline.probe(self._lifelines_of(ranks))

    def _lifelines_of(self, ranks: Iterable[int]) -> dict[int, str]:
        return {rank: address for rank in ranks if (address := self._lifelines.get(rank))}


def _has_lost_ranks(backend: "Backend") -> bool:
    with contextlib.suppress(dist.DistBackendError):  # It was aborted.
        return bool(backend._blamed())
    return False
