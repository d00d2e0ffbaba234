"""The other ranks' end of the bootstrap channel."""

import contextlib
import json
import time
from multiprocessing.connection import Connection

from torch_ext._backend.bootstrap import sockets
from torch_ext._backend.bootstrap.channel import BootstrapChannel, Entry


class PeerChannel(BootstrapChannel):
    _connection: Connection | None = None

    def finish(self) -> None:
        self._step += 1
        if not self._connection:
            self._store.set(self._key(self.rank), "{}")

    def receive_descriptor(self) -> int:
        """What rank 0 sends."""
        connection = self._connection
        assert connection
        self._poll(lambda seconds: bool(sockets.readable([connection], seconds)), lambda: [0])
        return sockets.receive_descriptor(connection)

    def _exchange(self, entry: Entry) -> list[Entry]:
        entries: list[Entry] = []

        def answered(seconds: float) -> bool:
            nonlocal entries
            if self._step == 1 and not self._connection:
                self._follow_token(entry)
            entries = (
                self._read_connection(self._connection, entry, seconds)
                if self._connection
                else self._read_store(seconds)
            )
            return any(other["nonce"] == self._nonce for other in entries)

        if self._step > 1:
            self._send(entry)
        self._poll(answered, self._awaited)
        return entries

    def _follow_token(self, entry: Entry) -> None:
        if self._store.check(["token"]) and (token := self._store.get("token").decode()) != self._token:
            self._token = token
            with contextlib.suppress(OSError):  # The store will do.
                if connection := sockets.connect(token):
                    self._connection = self.enter_context(connection)
            self._send(entry)

    def _send(self, entry: Entry) -> None:
        if self._connection:
            with contextlib.suppress(OSError):  # Reading then fails too.
                self._connection.send_bytes(json.dumps(entry).encode())
        else:
            self._store.set(self._key(self.rank), json.dumps(entry))

    def _read_connection(self, connection: Connection, entry: Entry, seconds: float) -> list[Entry]:
        try:
            message = sockets.receive(connection) if sockets.readable([connection], seconds) else b""
            return json.loads(message or "[]")
        except (OSError, EOFError):
            if self._step > 1:
                raise self._error(f"{self._spell([0])} died or gave up") from None
        # Rank 0 had no descriptor for this connection, or is gone: the store tells which.
        connection.close()
        self._connection = None
        self._send(entry)
        return []

    def _read_store(self, seconds: float) -> list[Entry]:
        entries = self._load_entries() if self._token else []
        if not any(other["nonce"] == self._nonce for other in entries):
            time.sleep(seconds)
        return entries

    def _awaited(self) -> list[int]:
        late = (
            json.loads(self._store.get(self._key("late"))) if self._store.check([self._key("late")]) else []
        )
        return [rank for rank in late if rank != self.rank] or [0]
