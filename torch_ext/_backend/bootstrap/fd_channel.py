"""Finds the ranks that really share memory with this one, and hands their segment round.

Each rank listens on a Unix socket with a random, abstract name. The lowest rank that it can reach there,
and that is the same user, leads its host. No host name is trusted and no file is made.
"""

import contextlib
import functools
import os
import secrets
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

from torch_ext._backend.bootstrap import sockets


class Doorway(contextlib.ExitStack):
    """This rank's sockets for one rendezvous. Leaving the context closes them."""

    def __init__(self, timeout: timedelta) -> None:
        super().__init__()
        self._seconds = min(timeout.total_seconds(), 1e6)

    def listen(self) -> str:
        """Returns the address to give to the other ranks."""
        address = secrets.token_hex(16)
        self._listener = self.enter_context(sockets.listen(address))
        self._listener.settimeout(self._seconds)
        return address

    def follow(self, candidates: Iterable[tuple[int, str]]) -> int | None:
        """Connects to the first reachable of these ranks and addresses, and returns that rank."""
        for rank, address in candidates:
            if connection := sockets.connect(address):
                self._listener.close()
                self._leader = self.enter_context(connection)
                self._leader.settimeout(self._seconds)
                return rank
        return None

    def hand_out(self, descriptor: int, followers: int) -> None:
        while followers:
            if connection := sockets.accept(self._listener):
                followers -= 1
                with connection:
                    sockets.send_descriptor(connection, descriptor)

    def receive(self) -> int:
        return sockets.receive_descriptor(self._leader)


def usable_cores(affinities: Iterable[Iterable[int]], quota: float) -> int:
    """The cores that a host's ranks can keep busy between them."""
    return max(1, int(min(len({core for cores in affinities for core in cores}), quota)))


@functools.cache
def cpu_quota() -> float:
    """How many cores' worth of time the container allows."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    except (OSError, ValueError):  # No limit reads "max".
        return float(os.cpu_count() or 1)
