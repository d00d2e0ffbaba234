"""Lets the ranks of a new group exchange values, so that they succeed or fail together.

Rank 0 collects a value from each rank and hands back the list. Ranks that can reach it on a Unix socket talk
there, which is many times quicker than a store; the others use the store.

A store may still hold the keys of an earlier group with the same name, after a destroy or a restart. So all
keys lie under a token that rank 0 draws, and a rank only believes a list that has its own nonce in it.
Waiting is by polling, which unlike `Store.wait` notices Ctrl-C and dead ranks.
"""

import contextlib
import json
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torch_ext._backend.bootstrap import sockets

_SECONDS_BETWEEN_CHECKS = 0.2
_Entry = dict[str, Any]


def spell(global_ranks: Sequence[int]) -> str:
    """Returns "rank 2" or "ranks 0, 1"."""
    return f"rank{'s' * (len(global_ranks) > 1)} {', '.join(map(str, global_ranks))}"


@dataclass(frozen=True)
class Invitation:
    """What each member of a new group knows beforehand."""

    store: dist.Store
    name: str
    rank: int
    global_ranks: Sequence[int]
    timeout: timedelta
    has_left: Callable[[int], bool]
    """Whether a global rank is known to be gone."""


def meet(invitation: Invitation) -> "Meeting":
    return _Chair(invitation) if invitation.rank == 0 else _Guest(invitation)


class Meeting(contextlib.ExitStack):
    """One rank's part in it. Leaving the context closes its sockets."""

    def __init__(self, invitation: Invitation) -> None:
        super().__init__()
        self.name = invitation.name
        self.rank = invitation.rank
        self.global_ranks = invitation.global_ranks
        self.timeout = invitation.timeout
        self._store = invitation.store
        self._has_left = invitation.has_left
        self._nonce = secrets.token_hex(16)
        self._token = ""
        self._step = 0
        self.all_near = False
        """After a `gather`: whether every rank has reached rank 0's socket, and so can share its memory."""

    def gather(self, contribute: Callable[[], Any]) -> list[Any]:
        """Returns what `contribute` returned on each rank. If it raises on any, this raises on all."""
        cause = None
        entry: _Entry = {"rank": self.rank, "nonce": self._nonce}
        try:
            entry["value"] = contribute()
        except Exception as error:
            cause = error
            entry["error"] = str(error) or type(error).__name__
        self._step += 1
        entries = self._exchange(entry)
        ranks_by_error: dict[str, list[int]] = {}
        for other in entries:
            if "error" in other:
                ranks_by_error.setdefault(other["error"], []).append(other["rank"])
        if ranks_by_error:
            self.adjourn()
            reasons = "; ".join(f"{self._spell(ranks)}: {error}" for error, ranks in ranks_by_error.items())
            raise self._error(reasons) from cause
        self.all_near = all(other.get("near") for other in entries[1:])
        return [other["value"] for other in entries]

    def hand_out(self, descriptor: int, followers: int) -> None:
        """On rank 0, within a `gather`, if `all_near`."""
        raise NotImplementedError

    def receive(self) -> int:
        """On the others, what rank 0 hands out."""
        raise NotImplementedError

    def adjourn(self) -> None:
        """Lets rank 0 leave after those who use the store, since that may live in its process."""
        raise NotImplementedError

    def private_store(self, purpose: str) -> dist.Store:
        """A part of the store that no earlier group has used."""
        return dist.PrefixStore(f"{self._token}/{purpose}", self._store)

    def _exchange(self, entry: _Entry) -> list[_Entry]:
        raise NotImplementedError

    def _keep(self, line: socket.socket) -> socket.socket:
        line.setblocking(True)  # Whatever the program's default timeout for sockets is.
        return self.enter_context(line)

    def _key(self, what: int | str) -> str:
        return f"{self._token}/{self._step}/{what}"

    def _spell(self, ranks: Sequence[int]) -> str:
        return spell([self.global_ranks[rank] for rank in ranks])

    def _error(self, reason: str) -> dist.DistBackendError:
        return dist.DistBackendError(f'myext: could not set up group "{self.name}": {reason}')

    def _poll(self, done: Callable[[float], bool], awaited: Callable[[], list[int]]) -> None:
        """`done(seconds)` may wait that long. `awaited()` names the ranks that hold things up."""
        start, checks = time.monotonic(), 0
        while not done(min((waited := time.monotonic() - start) / 8 + 1e-4, 0.05)):
            if waited < (checks + 1) * _SECONDS_BETWEEN_CHECKS:
                continue
            checks += 1
            late = awaited()
            gone = [rank for rank in {0, *late} if self._has_left(self.global_ranks[rank])]
            gone = (
                sorted(rank for rank in gone if rank in late) or gone
            )  # Rank 0 may have left because of them.
            seconds = self.timeout.total_seconds()
            if not late or ((gone or waited > seconds) and done(0)):
                return
            if gone:
                raise self._error(f"{self._spell(gone)} died or exited")
            if waited > seconds:
                raise self._error(f"{self._spell(late)} did not arrive within the timeout of {seconds:g} s")


class _Chair(Meeting):
    def __init__(self, invitation: Invitation) -> None:
        super().__init__(invitation)
        self._token = self._nonce
        self._lines: dict[socket.socket, int | None] = {}  # To whom, once they have said so.
        self._distant = set(range(1, len(self.global_ranks)))
        self._listener = None
        if self._distant:
            with contextlib.suppress(OSError):  # The store will do.
                self._listener = self.enter_context(sockets.listen(self._token))
            self._store.set("token", self._token)

    def adjourn(self) -> None:
        self._step += 1
        self._await({rank: {} for rank in range(len(self.global_ranks)) if rank not in self._distant})

    def hand_out(self, descriptor: int, followers: int) -> None:
        for line in self._lines:
            sockets.send_descriptor(line, descriptor)

    def _exchange(self, entry: _Entry) -> list[_Entry]:
        if "error" in entry:
            self._tell(b"")  # Releases those who wait in `receive`. The others ignore it.
        by_rank = self._await({0: entry})
        self._stop_listening()
        entries = [by_rank[rank] for rank in sorted(by_rank)]
        text = json.dumps(entries)
        self._tell(text.encode())
        if self._distant:
            self._store.set(self._key("all"), text)
        return entries

    def _tell(self, message: bytes) -> None:
        for line in self._lines:
            with contextlib.suppress(OSError):  # The next step reports it.
                sockets.send(line, message)

    def _await(self, by_rank: dict[int, _Entry]) -> dict[int, _Entry]:
        def missing() -> list[int]:
            return [rank for rank in range(len(self.global_ranks)) if rank not in by_rank]

        def all_in(seconds: float) -> bool:
            if missing() and not self._listen(by_rank, seconds):
                self._read_store(by_rank, [rank for rank in missing() if rank in self._distant])
            return not missing()

        def late() -> list[int]:
            for rank in self._distant.intersection(missing()):
                self._read_store(by_rank, [rank])
            self._store.set(self._key("late"), json.dumps(missing()))  # For the others' messages.
            return missing()

        self._poll(all_in, late)
        return by_rank

    def _read_store(self, by_rank: dict[int, _Entry], ranks: list[int]) -> None:
        keys = [self._key(rank) for rank in ranks]
        if keys and self._store.check(keys):
            by_rank.update(zip(ranks, map(json.loads, self._store.multi_get(keys)), strict=True))

    def _listen(self, by_rank: dict[int, _Entry], seconds: float) -> bool:
        """Returns whether anything came."""
        silent = [line for line, rank in self._lines.items() if rank not in by_rank]
        ready = sockets.readable([*silent, self._listener] if self._listener else silent, seconds)
        for source in ready:
            if source in self._lines:
                self._read_line(source, by_rank)
            else:
                self._answer()
        return bool(ready)

    def _answer(self) -> None:
        assert self._listener
        try:
            if connection := sockets.accept(self._listener):
                self._lines[self._keep(connection)] = None
        except OSError:  # Out of descriptors: the other callers go to the store.
            self._stop_listening()

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    def _read_line(self, line: socket.socket, by_rank: dict[int, _Entry]) -> None:
        try:
            entry = {**json.loads(sockets.receive(line)), "near": True}
            self._lines[line] = entry["rank"]
        except OSError:
            if (rank := self._lines.pop(line)) is None:
                return
            entry = {"rank": rank, "nonce": "", "error": "died or exited"}
        by_rank[entry["rank"]] = entry
        self._distant.discard(entry["rank"])


class _Guest(Meeting):
    _line: socket.socket | None = None

    def adjourn(self) -> None:
        self._step += 1
        if not self._line:
            self._store.set(self._key(self.rank), "{}")

    def receive(self) -> int:
        line = self._line
        assert line
        self._poll(lambda seconds: bool(sockets.readable([line], seconds)), lambda: [0])
        return sockets.receive_descriptor(line)

    def _exchange(self, entry: _Entry) -> list[_Entry]:
        entries: list[_Entry] = []

        def answered(seconds: float) -> bool:
            nonlocal entries
            if self._step == 1 and not self._line:
                self._follow_token(entry)
            entries = self._read_line(self._line, entry, seconds) if self._line else self._read_store(seconds)
            return any(other["nonce"] == self._nonce for other in entries)

        if self._step > 1:
            self._send(entry)
        self._poll(answered, self._awaited)
        return entries

    def _follow_token(self, entry: _Entry) -> None:
        if self._store.check(["token"]) and (token := self._store.get("token").decode()) != self._token:
            self._token = token
            with contextlib.suppress(OSError):  # The store will do.
                if connection := sockets.connect(token):
                    self._line = self._keep(connection)
            self._send(entry)

    def _send(self, entry: _Entry) -> None:
        if self._line:
            with contextlib.suppress(OSError):  # Reading then fails too.
                sockets.send(self._line, json.dumps(entry).encode())
        else:
            self._store.set(self._key(self.rank), json.dumps(entry))

    def _read_line(self, line: socket.socket, entry: _Entry, seconds: float) -> list[_Entry]:
        try:
            return json.loads(sockets.receive(line) or "[]") if sockets.readable([line], seconds) else []
        except OSError:
            if self._step > 1:
                raise self._error(f"{self._spell([0])} died or gave up") from None
        # Rank 0 had no descriptor for this line, or is gone: the store tells which.
        line.close()
        self._line = None
        self._send(entry)
        return []

    def _read_store(self, seconds: float) -> list[_Entry]:
        entries: list[_Entry] = []
        if self._token and self._store.check([self._key("all")]):
            entries = json.loads(self._store.get(self._key("all")))
        if not any(other["nonce"] == self._nonce for other in entries):
            time.sleep(seconds)
        return entries

    def _awaited(self) -> list[int]:
        late = (
            json.loads(self._store.get(self._key("late"))) if self._store.check([self._key("late")]) else []
        )
        return [rank for rank in late if rank != self.rank] or [0]
