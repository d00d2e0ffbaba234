"""Makes the Gloo group that carries a myext group's traffic between hosts."""

import contextlib
import os
import stat
from datetime import timedelta

import torch.distributed as dist

# Gloo's sockets, as (descriptor, inode).
_connections: set[tuple[int, int]] = set()


def create_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> "dist.ProcessGroupGloo":
    before = _open_sockets()
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    after = _open_sockets()
    _connections.intersection_update(after)
    _connections.update(after - before)
    return gloo


def _open_sockets() -> set[tuple[int, int]]:
    sockets = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            facts = os.fstat(descriptor)
            if stat.S_ISSOCK(facts.st_mode):
                sockets.add((descriptor, facts.st_ino))
    return sockets


def _hang_up_in_child() -> None:
    """Other hosts learn of a death when its connections close, which a DataLoader worker must not prevent."""
    if _connections:
        with open(os.devnull) as nothing:
            for descriptor, _inode in _connections & _open_sockets():
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
        _connections.clear()


os.register_at_fork(after_in_child=_hang_up_in_child)
