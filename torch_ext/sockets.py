"""Unix sockets between processes of one user. Their names are abstract, so they leave no file."""

import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection

_UCRED = struct.Struct("iII")


def listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0myext-{name}")
    listener.listen(socket.SOMAXCONN)
    return listener


def connect(name: str) -> socket.socket | None:
    """None if no process of this user listens there, as on another host or in another network namespace."""
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(f"\0myext-{name}") == 0:
        return _if_same_user(connection)
    connection.close()
    return None


def accept(listener: socket.socket) -> socket.socket | None:
    """None if the caller was another user."""
    return _if_same_user(listener.accept()[0])


def _if_same_user(connection: socket.socket) -> socket.socket | None:
    _pid, uid, _gid = _UCRED.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
    if uid == os.geteuid():
        return connection
    connection.close()
    return None


def as_line(connection: socket.socket) -> Connection:
    """Takes the socket over, to send whole messages."""
    connection.setblocking(True)
    return Connection(connection.detach())


def readable(
    sources: Sequence[socket.socket | Connection], seconds: float
) -> list[socket.socket | Connection]:
    """Waits at most that long for any of them."""
    if not sources:
        time.sleep(seconds)  # poll cannot wait less than a millisecond.
        return []
    poll = select.poll()
    for source in sources:
        poll.register(source, select.POLLIN)
    ready = dict(poll.poll(seconds * 1000))
    return [source for source in sources if source.fileno() in ready]
