"""Unix sockets between processes of one user. Their names are abstract, so they leave no file."""

import contextlib
import os
import select
import socket
import struct
import time
from collections.abc import Sequence

_UCRED = struct.Struct("iII")
_LENGTH = struct.Struct("!i")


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


def send(connection: socket.socket, message: bytes) -> None:
    connection.sendall(_LENGTH.pack(len(message)) + message)


def receive(connection: socket.socket) -> bytes:
    """Returns one whole message."""
    (length,) = _LENGTH.unpack(_read(connection, _LENGTH.size))
    return _read(connection, length)


def _read(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionResetError("the other side has hung up")
        data += more
    return data


def send_descriptor(connection: socket.socket, descriptor: int) -> None:
    """It travels with an empty message. A receiver that is gone reports its own trouble."""
    with contextlib.suppress(ConnectionError):
        socket.send_fds(connection, [_LENGTH.pack(0)], [descriptor])


def receive_descriptor(connection: socket.socket) -> int:
    with contextlib.suppress(ConnectionError):
        _message, descriptors, flags, _address = socket.recv_fds(connection, _LENGTH.size, 1)
        if descriptors:
            os.set_inheritable(descriptors[0], False)
            return descriptors[0]
        if flags & socket.MSG_CTRUNC:
            raise OSError("cannot receive shared memory: too many open files")
    raise OSError("got no shared memory from the host's first rank")


def readable(sources: Sequence[socket.socket], seconds: float) -> list[socket.socket]:
    """Waits at most that long for any of them."""
    if not sources:
        time.sleep(seconds)  # poll cannot wait less than a millisecond.
        return []
    poll = select.poll()
    for source in sources:
        poll.register(source, select.POLLIN)
    ready = dict(poll.poll(seconds * 1000))
    return [source for source in sources if source.fileno() in ready]
