"""Finds the ranks that really share memory with this one, and passes their segment along.

Each rank listens on a Unix socket with a random, abstract name, and connects to the nearest lower rank that
it can reach there as the same user. So a host's ranks form a chain, whose length no listen backlog limits.
No host name is trusted and no file is made.
"""

import contextlib
import secrets
from collections.abc import Iterable
from datetime import timedelta

from torch_ext._backend.bootstrap import sockets


class FdChannel(contextlib.ExitStack):
    """This rank's link in the chain. Leaving the context closes its sockets."""

    def __init__(self, timeout: timedelta) -> None:
        super().__init__()
        self._seconds = min(timeout.total_seconds(), 1e6)

    def listen(self) -> str:
        """Returns the address to give to the other ranks."""
        address = secrets.token_hex(16)
        self._listener = self.enter_context(sockets.listen(address))
        self._listener.settimeout(self._seconds)
        return address

    def connect(self, candidates: Iterable[tuple[int, str]]) -> int | None:
        """Connects to the first reachable of these ranks and addresses, and returns that rank."""
        for rank, address in candidates:
            if connection := sockets.connect(address):
                self._parent = self.enter_context(connection)
                return rank
        return None

    def send_descriptor(self, descriptor: int, children: int) -> None:
        while children:
            if connection := sockets.accept(self._listener):
                children -= 1
                with connection:
                    sockets.send_descriptor(connection, descriptor)

    def receive_descriptor(self) -> int:
        if not self._parent.poll(self._seconds):
            raise TimeoutError(f"got no shared memory within the timeout of {self._seconds:g} s")
        return sockets.receive_descriptor(self._parent)
