"""Lets the ranks of a new group exchange values through the store, so that they succeed or fail together."""

import json
import secrets
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_SECONDS_BETWEEN_CHECKS = 0.2


def spell(global_ranks: Sequence[int]) -> str:
    """Returns "rank 2" or "ranks 0, 1"."""
    return f"rank{'s' * (len(global_ranks) > 1)} {', '.join(map(str, global_ranks))}"


class Meeting:
    """Rank 0 collects a value from each rank and publishes the list, which keeps the store's load linear.

    A store may still hold the keys of an earlier group with the same name, after a destroy or a restart.
    So all keys lie under a token that rank 0 draws, and a rank only believes a list that has its own nonce
    in it. Waiting is by polling, which unlike `Store.wait` notices Ctrl-C and dead ranks.
    """

    def __init__(
        self,
        store: dist.Store,
        name: str,
        rank: int,
        global_ranks: Sequence[int],
        timeout: timedelta,
        has_left: Callable[[int], bool],
    ) -> None:
        self.name = name
        self.rank = rank
        self.global_ranks = global_ranks
        self.timeout = timeout
        self._store = store
        self._has_left = has_left
        self._nonce = secrets.token_hex(8)
        self._token = self._nonce if rank == 0 else ""
        self._step = 0
        if rank == 0 and len(global_ranks) > 1:
            store.set("token", self._token)

    def gather(self, contribute: Callable[[], Any]) -> list[Any]:
        """Returns what `contribute` returned on each rank. If it raises on any, this raises on all."""
        cause = None
        try:
            entry = {"nonce": self._nonce, "value": contribute()}
        except Exception as error:
            cause = error
            entry = {"nonce": self._nonce, "error": str(error) or type(error).__name__}
        self._step += 1
        entries = self._collect(entry) if self.rank == 0 else self._report(entry)
        ranks_by_error: dict[str, list[int]] = {}
        for global_rank, other in zip(self.global_ranks, entries, strict=True):
            if "error" in other:
                ranks_by_error.setdefault(other["error"], []).append(global_rank)
        if ranks_by_error:
            self.adjourn()
            reasons = "; ".join(f"{spell(ranks)}: {error}" for error, ranks in ranks_by_error.items())
            raise self.error(reasons) from cause
        return [other["value"] for other in entries]

    def adjourn(self) -> None:
        """Rank 0 leaves last, since the store may live in its process."""
        self._step += 1
        if self.rank == 0:
            self._await_entries()
        else:
            self._store.set(self._key(self.rank), "")

    def private_store(self, purpose: str) -> dist.Store:
        """A part of the store that no earlier group has used."""
        return dist.PrefixStore(f"{self._token}/{purpose}", self._store)

    def error(self, reason: str) -> dist.DistBackendError:
        return dist.DistBackendError(f'myext: could not set up group "{self.name}": {reason}')

    def _key(self, rank: int | str) -> str:
        return f"{self._token}/{self._step}/{rank}"

    def _await_entries(self) -> list[str]:
        keys = [self._key(rank) for rank in range(1, len(self.global_ranks))]
        self._poll(lambda: not keys or self._store.check(keys))
        return keys

    def _collect(self, entry: dict[str, Any]) -> list[dict[str, Any]]:
        keys = self._await_entries()
        if not keys:
            return [entry]
        entries = [entry, *map(json.loads, self._store.multi_get(keys))]
        self._store.set(self._key("all"), json.dumps(entries))
        return entries

    def _report(self, entry: dict[str, Any]) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = []

        def published() -> bool:
            nonlocal entries
            if self._step == 1 and self._store.check(["token"]):
                token = self._store.get("token").decode()
                if token != self._token:
                    self._token = token
                    self._store.set(self._key(self.rank), json.dumps(entry))
            if self._token and self._store.check([self._key("all")]):
                entries = json.loads(self._store.get(self._key("all")))
            return entry["nonce"] in (other["nonce"] for other in entries)

        if self._step > 1:
            self._store.set(self._key(self.rank), json.dumps(entry))
        self._poll(published)
        return entries

    def _poll(self, done: Callable[[], bool]) -> None:
        start, checks = time.monotonic(), 0
        while not done():
            waited = time.monotonic() - start
            if waited > (checks + 1) * _SECONDS_BETWEEN_CHECKS:
                checks += 1
                self._check_peers(done, timed_out=waited > self.timeout.total_seconds())
            time.sleep(min(waited / 8, 0.05))

    def _check_peers(self, done: Callable[[], bool], timed_out: bool) -> None:
        def missing(rank: int) -> bool:
            return not self._store.check([self._key(rank)])

        others = [rank for rank in range(len(self.global_ranks)) if rank != self.rank]
        gone = [rank for rank in others if self._has_left(self.global_ranks[rank])]
        if self.rank == 0:  # Those that have adjourned may leave.
            gone = list(filter(missing, gone))
        if gone and not done():
            raise self.error(f"{spell([self.global_ranks[rank] for rank in gone])} died or exited")
        if timed_out and not done():
            late = [rank for rank in others if rank != 0 and missing(rank)] if self._token else []
            who = spell([self.global_ranks[rank] for rank in late or [0]])
            raise self.error(f"{who} did not arrive within the timeout of {self.timeout.total_seconds():g} s")
