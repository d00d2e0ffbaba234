"""Rank 0's end of the bootstrap channel: it collects the entries, and hands back the list."""

import contextlib
import json
from multiprocessing.connection import Connection

from torch_ext._backend.bootstrap import sockets
from torch_ext._backend.bootstrap.channel import BootstrapChannel, Entry, GroupSpec


class RootChannel(BootstrapChannel):
    def __init__(self, spec: GroupSpec) -> None:
        super().__init__(spec)
        self._token = self._nonce
        self._connections: dict[Connection, int | None] = {}  # To whom, once they have said so.
        self._remote = set(range(1, len(self.global_ranks)))
        self._listener = None
        if self._remote:
            with contextlib.suppress(OSError):  # The store will do.
                self._listener = self.enter_context(sockets.listen(self._token))
            self._store.set("token", self._token)

    def finish(self) -> None:
        self._step += 1
        self._await({rank: {} for rank in range(len(self.global_ranks)) if rank not in self._remote})

    def send_descriptor(self, descriptor: int) -> None:
        """To every other rank, within an `all_gather`, if `all_local`."""
        for connection in self._connections:
            sockets.send_descriptor(connection, descriptor)

    def _exchange(self, entry: Entry) -> list[Entry]:
        if "error" in entry:
            self._broadcast(b"")  # Releases those who wait for a descriptor. The others ignore it.
        by_rank = self._await({0: entry})
        self._stop_listening()
        entries = [by_rank[rank] for rank in sorted(by_rank)]
        text = json.dumps(entries).encode()
        self._broadcast(text)
        if self._remote:
            self._store_entries(text)
        return entries

    def _broadcast(self, message: bytes) -> None:
        for connection in self._connections:
            with contextlib.suppress(OSError):  # The next step reports it.
                connection.send_bytes(message)

    def _await(self, by_rank: dict[int, Entry]) -> dict[int, Entry]:
        def missing() -> list[int]:
            return [rank for rank in range(len(self.global_ranks)) if rank not in by_rank]

        def all_in(seconds: float) -> bool:
            if missing() and not self._listen(by_rank, seconds):
                self._read_store(by_rank, [rank for rank in missing() if rank in self._remote])
            return not missing()

        def late() -> list[int]:
            for rank in self._remote.intersection(missing()):
                self._read_store(by_rank, [rank])
            self._store.set(self._key("late"), json.dumps(missing()))  # For the others' messages.
            return missing()

        self._poll(all_in, late)
        return by_rank

    def _read_store(self, by_rank: dict[int, Entry], ranks: list[int]) -> None:
        keys = [self._key(rank) for rank in ranks]
        if keys and self._store.check(keys):
            by_rank.update(zip(ranks, map(json.loads, self._store.multi_get(keys)), strict=True))

    def _listen(self, by_rank: dict[int, Entry], seconds: float) -> bool:
        """Returns whether anything came."""
        silent = [connection for connection, rank in self._connections.items() if rank not in by_rank]
        ready = sockets.readable([*silent, self._listener] if self._listener else silent, seconds)
        for source in ready:
            if isinstance(source, Connection):
                self._read_connection(source, by_rank)
            else:
                self._accept()
        return bool(ready)

    def _accept(self) -> None:
        assert self._listener
        try:
            if connection := sockets.accept(self._listener):
                self._connections[self.enter_context(connection)] = None
        except OSError:  # Out of descriptors: the other callers go to the store.
            self._stop_listening()

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    def _read_connection(self, connection: Connection, by_rank: dict[int, Entry]) -> None:
        try:
            entry = {**json.loads(connection.recv_bytes()), "local": True}
            self._connections[connection] = entry["rank"]
        except (OSError, EOFError):
            if (rank := self._connections.pop(connection)) is None:
                return
            entry = {"rank": rank, "nonce": "", "error": "died or exited"}
        by_rank[entry["rank"]] = entry
        self._remote.discard(entry["rank"])
