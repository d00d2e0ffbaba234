"""Shows what a group has been doing."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch.distributed as dist

from torch_ext._backend.liveness.detector import FailureDetector
from torch_ext._backend.lookup import find_backend
from torch_ext._compat.groups import backends_of, default_group, members_by_group


@dataclass(frozen=True)
class Operation:
    """One call on a group."""

    kind: str
    """Such as "all_reduce" or "send"."""
    description: str
    """As in error messages: "all_reduce SUM float32[1024]"."""
    sequence: int | None
    """The collective's number in error messages; None for send, recv and calls handed to NCCL."""
    bytes: int
    """The larger of this rank's input and output."""
    state: Literal["pending", "done", "failed", "delegated"]
    """A call handed to NCCL is "delegated"."""


@dataclass(frozen=True)
class Total:
    """All calls of one kind since the group was made."""

    calls: int
    bytes: int


@dataclass(frozen=True)
class Host:
    """Global ranks that share memory."""

    name: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Network:
    """How this rank reaches the other hosts."""

    engine: Literal["gloo", "ucx"]
    devices: tuple[str, ...]
    """Such as "tcp/eth0" or "rc_mlx5/mlx5_0:1"."""


@dataclass(frozen=True)
class GroupInfo:
    """A snapshot of one group, as this rank sees it."""

    hosts: tuple[Host, ...]
    gpu_route: Literal["shared", "nccl", "host"] | None
    """None before the group's first GPU collective."""
    recent: tuple[Operation, ...]
    """The last 128 operations that have started, oldest first."""
    totals: dict[str, Total]
    error: str | None
    """Why the group has failed, if it has."""
    replaces: tuple[str, ...] = ()
    """The backends that the program asked for, if myext serves the group through ``MYEXT_REPLACE``."""
    network: Network | None = None
    """None for a group on one host."""
    failed_ranks: tuple[int, ...] = ()
    """The global ranks of the members that are known to have died."""
    waited_for: dict[int, float] = field(default_factory=dict)
    """For each member's global rank, the seconds that this rank has waited because that one came last."""
    lost_ranks: tuple[int, ...] = ()
    """The global ranks of the members that a failed group lacks, for any reason. None after a mismatch."""


def group_info(group: dist.ProcessGroup | None = None) -> GroupInfo:
    """Returns a myext group's placement, recent operations and totals. It waits for no other rank.

    It may be called from another thread while a collective is blocked, and after the group has failed.

    >>> import torch, torch.distributed as dist, torch_ext
    >>> _ = torch_ext.ensure_process_group()
    >>> group = dist.new_group()
    >>> dist.all_reduce(torch.ones(4), group=group)
    >>> info = torch_ext.group_info(group)
    >>> info.recent[-1].description
    'all_reduce SUM float32[4]'
    >>> info.totals
    {'all_reduce': Total(calls=1, bytes=16)}
    """
    if group is None:
        group = default_group()
    backend = find_backend(group)
    if backend is None:
        raise ValueError(
            'group_info needs a group that this rank is in, made with backend="myext" or under MYEXT_REPLACE'
        )
    network = backend._network()
    has_other_backends = any(other is not backend for other in backends_of(group))
    failed_ranks, lost_ranks = detector_of(group).failed_and_lost_ranks(has_other_backends)
    return GroupInfo(
        hosts=tuple(Host(name, tuple(ranks)) for name, ranks in backend._hosts()),
        gpu_route=backend._gpu_route(),
        recent=tuple(
            Operation(kind, description, sequence or None, size, state)
            for kind, description, sequence, size, state in backend._recent_operations()
        ),
        totals={kind: Total(*total) for kind, total in backend._totals().items()},
        error=backend._error(),
        replaces=tuple(sorted(set(backend._aliases) - {backend.name()})),
        network=Network(network[0], tuple(network[1])) if network else None,
        failed_ranks=failed_ranks,
        lost_ranks=lost_ranks,
        waited_for=sys.modules["torch_ext._C"].waited_for(backend),
    )


def detector_of(group: dist.ProcessGroup) -> FailureDetector:
    """For a group that myext serves. One that torch does not list, as a merged one, has ranks of its own."""
    backend, listed = find_backend(group), list(members_by_group())
    assert backend
    if group not in listed:
        return FailureDetector(backend, None, [])
    others = [other for other in map(find_backend, listed) if other and other is not backend]
    return FailureDetector(backend, find_backend(dist.group.WORLD), others)


@contextlib.contextmanager
def marking_calls_as_traced() -> Iterator[None]:
    """Lets errors about this thread's collectives say that they came from inside torch.jit.trace."""
    native = sys.modules.get("torch_ext._C")
    before = native and native.set_inside_trace(True)
    try:
        yield
    finally:
        if native:
            native.set_inside_trace(before)
