"""Makes the Gloo group that carries a myext group's traffic between hosts."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from torch_ext._backend.bootstrap.channel import BootstrapChannel
from torch_ext._compat import backends

# Gloo's sockets, as (descriptor, inode).
_connections: set[tuple[int, int]] = set()


def prepare_gloo(size: int, set_up: contextlib.ExitStack) -> list[Any]:
    """Returns Gloo's devices. It checks what can be checked, as Gloo waits in vain for a rank that fails.

    The sockets that open before `set_up` closes are taken for Gloo's.
    """
    set_up.enter_context(_noting_new_sockets())
    with _new_threads_do_not_preempt():
        devices = _create_devices()
    _require_descriptors(size * len(devices) + 4)
    return devices


def connect_gloo(channel: BootstrapChannel, devices: list[Any]) -> "dist.ProcessGroupGloo":
    # The threads serve Gloo's own collectives, which go unused.
    options = backends.gloo_options(devices, channel.timeout, threads=1)
    return backends.Gloo(channel.private_store("gloo"), channel.rank, len(channel.global_ranks), options)


def _create_devices() -> list[Any]:
    interfaces = [
        name.strip() for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name.strip()
    ]
    try:
        devices = [backends.Gloo.create_device(interface=name) for name in interfaces]
        return devices or [backends.Gloo.create_default_device()]
    except RuntimeError as error:
        raise OSError(f"Gloo cannot listen (GLOO_SOCKET_IFNAME={','.join(interfaces)}): {error}") from error


@contextlib.contextmanager
def _new_threads_do_not_preempt() -> Iterator[None]:
    """Gloo's network thread spins while a sender holds a connection's lock.

    If its wake-up takes the sender's core, it spins for a whole time slice, which is milliseconds.
    """
    with contextlib.ExitStack() as restore:
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # A sandbox may refuse.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _require_descriptors(count: int) -> None:
    with contextlib.ExitStack() as files:
        for _ in range(count):
            files.enter_context(open(os.devnull, "rb", buffering=0))


@contextlib.contextmanager
def _noting_new_sockets() -> Iterator[None]:
    before = _open_sockets()
    yield
    after = _open_sockets()
    _connections.intersection_update(after)
    _connections.update(after - before)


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
