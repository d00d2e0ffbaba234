"""Prints the share of a 1 Gbit/s link that large calls use, between two namespaces of two ranks each.

Run it as root: `python -m tests.hosts.shaped_link`.
"""

import os
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from tests.engines import ENGINES
from tests.hosts.namespaces import ADDRESSES, linked_namespaces

_LINK_BYTES_PER_SECOND = 1e9 / 8
_CROSSING_BYTES = 32 << 20
_ROUNDS = 5


def _calls(group):
    """Each must move `_CROSSING_BYTES` over the link, in the busier direction, and need move no more."""
    count = _CROSSING_BYTES // 4
    crossing, piece, pieces = torch.zeros(count), torch.zeros(count // 2), torch.zeros(2 * count)
    halves, other_halves = torch.zeros(count), torch.zeros(count)
    return {
        "all_reduce": lambda: dist.all_reduce(crossing, group=group),
        "reduce": lambda: dist.reduce(crossing, 0, group=group),
        "broadcast": lambda: dist.broadcast(crossing, 0, group=group),
        "all_gather": lambda: dist.all_gather(list(pieces.chunk(4)), piece, group=group),
        "reduce_scatter": lambda: dist.reduce_scatter(piece, list(pieces.chunk(4)), group=group),
        "all_to_all": lambda: dist.all_to_all_single(other_halves, halves, group=group),
    }


def _share_of_link(call):
    seconds = []
    for _ in range(1 + _ROUNDS):
        dist.barrier()
        start = time.perf_counter()
        call()
        dist.barrier()  # A sender may return while its data is in the socket.
        seconds.append(time.perf_counter() - start)
    return _CROSSING_BYTES / statistics.median(seconds[1:]) / _LINK_BYTES_PER_SECOND


def _socket_both_ways(rank):
    """What TCP itself reaches when its acknowledgements queue behind the other direction's data."""
    address = (ADDRESSES["a"], 5000)
    listener = socket.create_server(address) if rank == 0 else None
    dist.barrier()
    connection = listener.accept()[0] if listener else socket.create_connection(address)
    outgoing, incoming = bytes(_CROSSING_BYTES), bytearray(_CROSSING_BYTES)

    def swap():
        with ThreadPoolExecutor() as sender:
            sender.submit(connection.sendall, outgoing)
            connection.recv_into(incoming, len(incoming), socket.MSG_WAITALL)

    return _share_of_link(swap)


def _on_shaped_link(body, placement):
    with linked_namespaces() as link:
        link.throttle("1gbit")
        return link.run(body, placement, timeout=300)[0]


def _measure(backend):
    def body(rank):
        return {name: _share_of_link(call) for name, call in _calls(dist.new_group(backend=backend)).items()}

    return _on_shaped_link(body, "aabb")


def main():
    rows = {}
    for engine in ENGINES:
        os.environ["MYEXT_NETWORK"] = engine
        rows[f"myext on {engine}"] = _measure("myext")
    rows["gloo"] = _measure("gloo")
    print("| |", " | ".join(f"`{name}`" for name in rows["gloo"]), "|")
    print("|---|" + "--:|" * len(rows["gloo"]))
    for name, shares in rows.items():
        print(f"| {name} |", " | ".join(f"{share:.0%}" for share in shares.values()), "|")
    print(f"\nA plain socket, both ways at once: {_on_shaped_link(_socket_both_ways, 'ab'):.0%}")


if __name__ == "__main__":
    main()
