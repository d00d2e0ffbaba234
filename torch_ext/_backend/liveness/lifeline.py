"""Tells whether a rank on another host is still in the job, also when no group connects to it any more.

A lifeline is a TCP port on which a rank listens while it is in the default group. No data crosses it. The
kernel answers for a stopped process, and refuses once it has left. A host that is cut off says nothing.
"""

import contextlib
import errno
import fcntl
import os
import select
import socket
import struct
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch_ext._backend.build import loader
from torch_ext._backend.settings import chosen_interfaces

if TYPE_CHECKING:
    from torch_ext._backend.bootstrap.rendezvous import Bootstrap
    from torch_ext._C import ControlBlock

_SECONDS_TO_ANSWER = 0.1
_PROBES_AT_ONCE = 64
_SIOCGIFADDR = 0x8915
_LEAVE_NO_TIME_WAIT = struct.pack("ii", 1, 0)


def exchange(bootstrap: "Bootstrap", control: "ControlBlock", host_of: Sequence[int]) -> list[str]:
    """Returns each rank's lifeline as "address:port", or "" where this rank cannot or need not use it.

    A firewall refuses a port as the kernel does for the dead. So only a lifeline that answers now is kept.
    """
    own_rank, network = bootstrap.channel.rank, _network_identity()
    host = host_of[own_rank]
    entries = bootstrap.all_gather(lambda: [_listen(control), network])
    # From another network, a loopback address would lead here.
    lifelines = {
        rank: address
        for rank, (address, theirs) in enumerate(entries)
        if address and host_of[rank] != host and (theirs == network or not address.startswith("127."))
    }
    neighbours = [rank for rank, other in enumerate(host_of) if other == host]

    def try_own_share() -> list[int]:
        share = list(lifelines)[neighbours.index(own_rank) :: len(neighbours)]
        found = probe({rank: lifelines[rank] for rank in share}, tries=2)
        return [rank for rank in share if not found.get(rank)]

    useless = bootstrap.all_gather(try_own_share)
    for neighbour in neighbours:
        for rank in useless[neighbour]:
            lifelines.pop(rank, None)
    return [lifelines.get(rank, "") for rank in range(len(host_of))]


def probe(lifelines: Mapping[int, str], tries: int = 1) -> dict[int, bool]:
    """Whether each rank is still there. It leaves out those of which nothing is heard."""
    found: dict[int, bool] = {}
    for _ in range(tries):  # A packet may be lost.
        ranks = [rank for rank in lifelines if rank not in found]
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


def _listen(control: "ControlBlock") -> str:
    """Empty if there is no port to be had. The others then have only the timeout to go by."""
    try:
        listener = socket.create_server((_own_address(), 0), backlog=socket.SOMAXCONN)
    except OSError:
        return ""
    address = "{}:{}".format(*listener.getsockname())
    loader.load().hold_lifeline(control, listener.detach(), address)
    return address


def _own_address() -> str:
    """The one that Gloo listens on."""
    if interfaces := chosen_interfaces():
        with socket.socket() as asker:
            request = fcntl.ioctl(asker, _SIOCGIFADDR, struct.pack("40s", interfaces[0].encode()))
        return socket.inet_ntoa(request[20:24])
    with contextlib.suppress(OSError):
        return socket.gethostbyname(socket.gethostname())
    return "127.0.0.1"


def _network_identity() -> str:
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {os.readlink('/proc/thread-self/ns/net')}"
