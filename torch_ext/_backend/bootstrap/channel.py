"""Lets the ranks of a new group exchange values, so that they succeed or fail together.

Rank 0 collects a value from each rank and hands back the list. Ranks that can reach it on a Unix socket talk
there, which is many times quicker than a store; the others use the store.

A store may still hold the keys of an earlier group with the same name, after a destroy or a restart. So all
keys lie under a token that rank 0 draws, and a rank only believes a list that has its own nonce in it.
Waiting is by polling, which unlike `Store.wait` notices Ctrl-C and dead ranks.
"""

import abc
import contextlib
import json
import secrets
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torch_ext._backend.waiting import pause_after
from torch_ext._text import grouped, spell

_SECONDS_BETWEEN_CHECKS = 0.2
_SECONDS_TO_LEARN_OF_A_DEATH = 1.5
_PART_BYTES = 4 << 20
Entry = dict[str, Any]


@dataclass(frozen=True)
class GroupSpec:
    """What each member of a new group knows beforehand."""

    store: dist.Store
    name: str
    rank: int
    global_ranks: Sequence[int]
    timeout: timedelta
    absence: Callable[[int], str | None]
    """Why a rank of the group will never come, if that is known: "died or exited", say."""
    merged: bool = False
    """The ranks come from several jobs, so `global_ranks` are of the group's own making."""


class BootstrapChannel(contextlib.ExitStack):
    """One rank's end. Leaving the context closes its sockets."""

    def __init__(self, spec: GroupSpec) -> None:
        super().__init__()
        self.name = spec.name
        self.rank = spec.rank
        self.global_ranks = spec.global_ranks
        self.timeout = spec.timeout
        self._store = spec.store
        self._absence = spec.absence
        self._nonce = secrets.token_hex(16)
        self._token = ""
        self._step = 0
        self.all_local = False
        """After an `all_gather`: whether all ranks reached rank 0's socket, and so can share memory."""
        self.on_wait: Callable[[list[int], float], None] = lambda late, seconds: None
        """Told a few times a second which ranks hold a step up, and for how long."""
        self.push(self._blame_lost_store)

    def all_gather(self, contribute: Callable[[], Any]) -> list[Any]:
        """Returns what `contribute` returned on each rank. If it raises on any, this raises on all."""
        cause = None
        entry: Entry = {"rank": self.rank, "nonce": self._nonce}
        try:
            entry["value"] = contribute()
        except Exception as error:
            cause = error
            entry["error"] = str(error).removeprefix(str(self._error(""))) or type(error).__name__
        self._step += 1
        entries = self._exchange(entry)
        self.raise_any({other["rank"]: other["error"] for other in entries if "error" in other}, cause)
        self.all_local = all(other.get("local") for other in entries[1:])
        return [other["value"] for other in entries]

    def raise_any(self, errors: Mapping[int, str], cause: Exception | None = None) -> None:
        """Ends the set-up if any rank has an error. All ranks must pass the same `errors`."""
        if ranks_by_error := grouped((error, rank) for rank, error in errors.items()):
            self.finish()
            reasons = "; ".join(f"{self._spell(ranks)}: {error}" for error, ranks in ranks_by_error.items())
            raise self._error(reasons) from cause

    def wait_for_all(self, done: Callable[[float], bool]) -> None:
        """Within a step, waits for what needs the other ranks. `done(seconds)` may wait that long."""
        self._poll(done, lambda: [rank for rank in range(len(self.global_ranks)) if rank != self.rank])

    @abc.abstractmethod
    def finish(self) -> None:
        """Lets rank 0 leave after those who use the store, since that may live in its process."""

    def private_store(self, purpose: str) -> dist.Store:
        """A part of the store that no earlier group has used."""
        return dist.PrefixStore(f"{self._token}/{purpose}", self._store)

    @abc.abstractmethod
    def _exchange(self, entry: Entry) -> list[Entry]:
        """Returns every rank's entry for this step, in rank order."""

    def _blame_lost_store(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        """The store often lives in rank 0, and then fails sooner than that rank's death is known."""
        if isinstance(error, dist.DistNetworkError):
            deadline = time.monotonic() + _SECONDS_TO_LEARN_OF_A_DEATH
            while time.monotonic() < deadline:
                if reason := self._absence(0):
                    raise self._error(f"{self._spell([0])} {reason}") from error
                time.sleep(0.05)

    def _key(self, what: int | str) -> str:
        return f"{self._token}/{self._step}/{what}"

    def _store_entries(self, text: bytes) -> None:
        """In parts, since a TCPStore takes no value over 8 MiB. The count comes last."""
        packed = zlib.compress(text, level=1)
        parts = [packed[start : start + _PART_BYTES] for start in range(0, len(packed), _PART_BYTES)]
        for index, part in enumerate(parts):
            self._store.set(self._key(f"all/{index}"), part)  # type: ignore[arg-type]
        self._store.set(self._key("all"), str(len(parts)))

    def _load_entries(self) -> list[Entry]:
        """Empty until they are stored."""
        if not self._store.check([self._key("all")]):
            return []
        keys = [self._key(f"all/{index}") for index in range(int(self._store.get(self._key("all"))))]
        entries: list[Entry] = json.loads(zlib.decompress(b"".join(map(self._store.get, keys))))
        return entries

    def _spell(self, ranks: Sequence[int]) -> str:
        return spell([self.global_ranks[rank] for rank in ranks])

    def _error(self, reason: str) -> dist.DistBackendError:
        return dist.DistBackendError(f'myext: could not set up group "{self.name}": {reason}')

    def _poll(self, done: Callable[[float], bool], awaited: Callable[[], list[int]]) -> None:
        """`done(seconds)` may wait that long. `awaited()` names the ranks that hold things up."""
        start, checks = time.monotonic(), 0
        while not done(pause_after(waited := time.monotonic() - start)):
            if waited < (checks + 1) * _SECONDS_BETWEEN_CHECKS:
                continue
            checks += 1
            late = awaited()
            reasons = {rank: reason for rank in {0, *late} if (reason := self._absence(rank))}
            # Rank 0 may have left because of the others.
            gone = sorted(reasons.keys() & late) or list(reasons)
            seconds = self.timeout.total_seconds()
            if not late or ((gone or waited > seconds) and done(0)):
                return
            if gone:
                raise self._error(f"{self._spell(gone)} {reasons[gone[0]]}")
            if waited > seconds:
                raise self._error(f"{self._spell(late)} did not arrive within the timeout of {seconds:g} s")
            self.on_wait(late, waited)
