"""Tells whether the process of a rank on another host has ended, also when no group connects to it any more.

A lifeline is a TCP port on which a process listens for as long as it lives. No data crosses it. The kernel
answers for a stopped process, and refuses once it has ended. A host that is off or cut off says nothing.
"""

import contextlib
import errno
import fcntl
import ipaddress
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

_SECONDS_TO_ANSWER = 0.1
_PROBES_AT_ONCE = 64
_SIOCGIFADDR = 0x8915
_LEAVE_NO_TIME_WAIT = struct.pack("ii", 1, 0)

_listeners: dict[str, socket.socket] = {}


def exchange(all_gather: Callable[[Callable[[], Any]], list[Any]], is_remote: Sequence[bool]) -> list[str]:
    """Returns each rank's lifeline as "address:port", or "" where this rank cannot or need not use it."""
    network = _network_identity()
    entries = all_gather(lambda: [*_listen(), network])
    # From another network, a loopback address would lead here, and be refused.
    return [
        f"{address}:{port}"
        if remote and port and (theirs == network or not ipaddress.ip_address(address).is_loopback)
        else ""
        for remote, (address, port, theirs) in zip(is_remote, entries, strict=True)
    ]


def probe(lifelines: Mapping[int, str]) -> dict[int, bool]:
    """Whether each rank's process still exists. It leaves out those of which nothing is heard."""
    ranks = [rank for rank, lifeline in lifelines.items() if lifeline]
    found: dict[int, bool] = {}
    for start in range(0, len(ranks), _PROBES_AT_ONCE):
        with contextlib.suppress(OSError):  # Out of descriptors, nothing is known.
            found |= _connect({rank: lifelines[rank] for rank in ranks[start : start + _PROBES_AT_ONCE]})
    return found


def _connect(lifelines: Mapping[int, str]) -> dict[int, bool]:
    with contextlib.ExitStack() as sockets:
        poll, pending, outcomes = select.poll(), {}, {}
        for rank, lifeline in lifelines.items():
            address, port = lifeline.split(":")
            end = sockets.enter_context(socket.socket())
            end.setblocking(False)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LEAVE_NO_TIME_WAIT)
            outcomes[rank] = end.connect_ex((address, int(port)))
            if outcomes[rank] == errno.EINPROGRESS:
                poll.register(end, select.POLLOUT)
                pending[end.fileno()] = rank, end
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        while pending and (ready := poll.poll(max(0, deadline - time.monotonic()) * 1000)):
            for descriptor, _ in ready:
                poll.unregister(descriptor)
                rank, end = pending.pop(descriptor)
                outcomes[rank] = end.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    return {rank: not code for rank, code in outcomes.items() if code in (0, errno.ECONNREFUSED)}


def _listen() -> tuple[str, int]:
    """The port is 0 if there is none to be had. The others then have only the timeout to go by."""
    try:
        address = _own_address()
        if address not in _listeners:
            _listeners[address] = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
            _listeners[address].setblocking(False)
    except OSError:
        return "", 0
    with contextlib.suppress(OSError):  # Empties the backlog, where earlier probes have piled up.
        while True:
            _listeners[address].accept()[0].close()
    return address, _listeners[address].getsockname()[1]


def _own_address() -> str:
    """The one that Gloo listens on."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip():
        with socket.socket() as asker:
            request = fcntl.ioctl(asker, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        return socket.inet_ntoa(request[20:24])
    with contextlib.suppress(OSError):
        return socket.gethostbyname(socket.gethostname())
    return "127.0.0.1"


def _network_identity() -> str:
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {os.readlink('/proc/thread-self/ns/net')}"


def _close_in_child() -> None:
    """A DataLoader worker must not answer for its dead parent."""
    while _listeners:
        _listeners.popitem()[1].close()


os.register_at_fork(after_in_child=_close_in_child)
