"""Unix sockets between processes of one user. Their names are abstract, so they leave no file."""

import contextlib
import os
import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

_UCRED = struct.Struct("iII")
_DESCRIPTOR_FOLLOWS = b"descriptor"


def listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0myext-{name}")
    listener.listen(socket.SOMAXCONN)
    return listener


def connect(name: str) -> Connection | None:
    """None if no process of this user listens there, as on another host, or if its backlog is full."""
    with socket.socket(socket.AF_UNIX) as end:
        end.setblocking(False)
        return _if_same_user(end) if end.connect_ex(f"\0myext-{name}") == 0 else None


def accept(listener: socket.socket) -> Connection | None:
    """None if the caller was another user."""
    with listener.accept()[0] as end:
        return _if_same_user(end)


def _if_same_user(end: socket.socket) -> Connection | None:
    _pid, uid, _gid = _UCRED.unpack(end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
    end.setblocking(True)  # Whatever the program's default timeout for sockets is.
    return Connection(end.detach()) if uid == os.geteuid() else None


@contextlib.contextmanager
def _socket_of(connection: Connection) -> Iterator[socket.socket]:
    """multiprocessing's `send_handle` needs a spare descriptor, and obeys the default timeout."""
    end = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, connection.fileno())
    try:
        end.setblocking(True)
        yield end
    finally:
        end.detach()


def send_descriptor(connection: Connection, descriptor: int) -> None:
    """A receiver that is gone reports its own trouble."""
    with contextlib.suppress(ConnectionError), _socket_of(connection) as end:
        connection.send_bytes(_DESCRIPTOR_FOLLOWS)
        socket.send_fds(end, [b"\0"], [descriptor])


def receive_descriptor(connection: Connection) -> int:
    """Raises if the sender has hung up, or has sent a message instead."""
    with contextlib.suppress(ConnectionError, EOFError), _socket_of(connection) as end:
        if connection.recv_bytes() == _DESCRIPTOR_FOLLOWS:
            _byte, descriptors, flags, _address = socket.recv_fds(end, 1, 1)
            if descriptors:
                os.set_inheritable(descriptors[0], False)
                return descriptors[0]
            if flags & socket.MSG_CTRUNC:
                raise OSError("cannot receive shared memory: too many open files")
    raise OSError("got no shared memory from the host's first rank")


def receive(connection: Connection) -> bytes:
    """Returns one message. A descriptor that was not asked for is dropped, and reads as an empty one."""
    if (message := connection.recv_bytes()) != _DESCRIPTOR_FOLLOWS:
        return message
    os.read(connection.fileno(), 1)
    return b""


def readable(
    sources: Sequence[Connection | socket.socket], seconds: float
) -> list[Connection | socket.socket]:
    """Waits at most that long for any of them. `Connection.poll` would make new_group a tenth slower."""
    if not sources:
        time.sleep(seconds)  # poll cannot wait less than a millisecond.
        return []
    poll = select.poll()
    for source in sources:
        poll.register(source, select.POLLIN)
    ready = dict(poll.poll(seconds * 1000))
    return [source for source in sources if source.fileno() in ready]
