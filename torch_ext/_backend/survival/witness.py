"""Gathers the evidence of deaths: locks on this host, the failures of groups, and lifelines."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch.distributed as dist

from torch_ext._backend.survival import lifeline

if TYPE_CHECKING:
    from torch_ext._C import Backend

# A failure travels between ranks as its text, and is often all that another host hears of a death.
_NAMES_THE_DEAD = re.compile(r"myext: ranks? (\d+(?:, \d+)*)(?: on host .*)? died, and ")
_PROBES_OF_A_SILENT_HOST = 5  # A packet may be lost.


class Witness:
    """What this process can tell of the members of one group, which it names by their ranks in that group."""

    def __init__(self, backend: "Backend", world: "Backend | None", others: Sequence["Backend"]) -> None:
        """`world` and `others` are the groups that have the same global ranks as this one."""
        self._backend = backend
        self._groups = [backend, *others]
        self._world = world or backend
        self.global_ranks = list(backend.options.global_ranks_in_group)
        own = self.global_ranks[backend.rank()]
        self._on_this_host = next(set(ranks) for _, ranks in backend._hosts() if own in ranks)
        self._lifelines = dict(enumerate(self._world._lifelines()))

    def dead(self) -> set[int]:
        """Communicates with nobody. On this host the locks tell, and elsewhere a broken connection may."""
        departures = self._departures()
        named = self._named_in_failures() - self._on_this_host
        return {
            rank for rank, other in enumerate(self.global_ranks) if departures.get(rank) or other in named
        }

    def gone(self, ranks: Sequence[int]) -> set[int]:
        """Those of `ranks` that have died, exited or destroyed the group. It looks for the first on its host.

        A rank that was stopped finds its connections closed, and takes the living for dead. So a lifeline has
        the last word.
        """
        dead = self.dead().intersection(ranks)
        exists = self._probe(dead.union(ranks[:1]))
        left = {rank for rank, died in self._departures().items() if not died}
        return {rank for rank in ranks if rank in left or not exists.get(rank, rank not in dead)}

    def unreachable(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` whose hosts do not answer."""
        silent = {rank for rank in ranks if self._lifelines.get(self.global_ranks[rank])}
        for _ in range(_PROBES_OF_A_SILENT_HOST):
            silent -= self._probe(silent).keys()
        return sorted(silent)

    def failed_ranks(self) -> tuple[int, ...]:
        """In global ranks. The failure names one death, but a host's ranks tend to die together."""
        if dead := self.dead():
            unknown = set(range(len(self.global_ranks))) - dead - self._departures().keys()
            dead.update(rank for rank, exists in self._probe(unknown).items() if not exists)
        return tuple(sorted(self.global_ranks[rank] for rank in dead))

    def _probe(self, ranks: Iterable[int]) -> dict[int, bool]:
        return lifeline.probe({rank: self._lifelines.get(self.global_ranks[rank], "") for rank in ranks})

    def _departures(self) -> dict[int, bool]:
        departures = self._backend._departures()
        if self._world is not self._backend:
            with contextlib.suppress(dist.DistBackendError):  # It was aborted.
                in_world = self._world._departures()
                departures |= {
                    rank: True for rank, other in enumerate(self.global_ranks) if in_world.get(other)
                }
        return departures

    def _named_in_failures(self) -> set[int]:
        named: set[int] = set()
        for group in self._groups:
            try:
                error = group._error()
            except dist.DistBackendError as last_failure:  # It was aborted.
                error = str(last_failure)
            if match := _NAMES_THE_DEAD.match(error or ""):
                named.update(map(int, match[1].split(", ")))
        return named
