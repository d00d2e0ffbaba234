"""Connects the ranks of a group through Gloo."""

import contextlib
import functools
import itertools
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from torch_ext._backend.bootstrap.channel import BootstrapChannel
from torch_ext._backend.bootstrap.rendezvous import Bootstrap
from torch_ext._backend.build import loader
from torch_ext._backend.network.listeners import open_listening, require_descriptors
from torch_ext._backend.settings import chosen_interfaces
from torch_ext._backend.waiting import in_daemon_thread, pause_after

if TYPE_CHECKING:
    from torch_ext._C import NetworkEngine

_SECONDS_TO_GIVE_UP = 0.1
_Gloo: Any = getattr(dist, "ProcessGroupGloo", None)  # torch's stubs lack most of it.


def connect_gloo(bootstrap: Bootstrap) -> "NetworkEngine":
    gloo, listeners = connect_all_pairs(bootstrap, threads=1)  # Gloo's own collectives go unused.
    native = loader.load()
    names = [f"tcp/{name}" for name in chosen_interfaces() or [native.interface_of_host_name()]]
    engine: NetworkEngine = native.GlooEngine(gloo, names)
    engine.close_on_fork(listeners)
    return engine


def connect_all_pairs(bootstrap: Bootstrap, threads: int) -> tuple[Any, set[str]]:
    """Returns torch's gloo backend and where its ranks listen. Unlike torch, it notices a rank's death."""
    devices: list[Any] = []

    def listen() -> list[str]:
        """It checks what can be checked, as Gloo waits in vain for a rank that fails."""
        addresses = []
        with _new_threads_do_not_preempt():
            for interface in chosen_interfaces() or [""]:
                device, listeners = open_listening(functools.partial(_create_device, interface), lambda _: 1)
                devices.append(device)
                addresses += listeners
        require_descriptors(len(bootstrap.channel.global_ranks) * len(devices) + 4)
        return addresses

    channel, listeners = bootstrap.channel, bootstrap.all_gather(listen)
    gloo = bootstrap.together(lambda: _connect(channel, devices, listeners[channel.rank], threads))
    return gloo, set(itertools.chain(*listeners))


def _create_device(interface: str) -> Any:
    """Gloo's lazy connections would never be made for a receive from any rank."""
    try:
        if interface:
            return _Gloo.create_device(interface=interface, lazy_init=False)
        return _Gloo.create_default_device(lazy_init=False)
    except RuntimeError as error:
        raise OSError(f"Gloo cannot listen (GLOO_SOCKET_IFNAME={interface}): {error}") from error


class _AbandonableStore(dist.Store):
    """Waits by polling. A TCPStore's own wait cannot be ended, and keeps other threads from the store."""

    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self._store = store
        self.abandoned = threading.Event()

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        start = time.monotonic()
        while not self._store.check(keys):
            if self.abandoned.wait(pause_after(time.monotonic() - start)):
                raise RuntimeError("the set-up has ended")


def _connect(channel: BootstrapChannel, devices: list[Any], listeners: list[str], threads: int) -> Any:
    """Gloo waits five timeouts for a dead rank, so a thread that can be left behind does that."""
    options = _Gloo._Options()
    options._devices, options._timeout, options._threads = devices, channel.timeout, threads
    store = _AbandonableStore(channel.private_store("gloo"))
    connect = functools.partial(_Gloo, store, channel.rank, len(channel.global_ranks), options)
    outcome, thread = in_daemon_thread("myext-connect", connect)
    try:
        channel.wait_for_all(lambda seconds: bool(futures.wait([outcome], seconds).done))
    finally:
        store.abandoned.set()
        all_are_gloos = len(listeners) == len(devices)
        if not futures.wait([outcome], _SECONDS_TO_GIVE_UP).done and all_are_gloos:
            with contextlib.suppress(OSError):  # The thread then ends at Gloo's timeout.
                _dial_in_for_all(listeners, len(channel.global_ranks))
        thread.join(_SECONDS_TO_GIVE_UP)
    return outcome.result()


def _dial_in_for_all(listeners: list[str], size: int) -> None:
    """Only a connection ends Gloo's wait for one. A peer opens it with its rank, and these then hang up."""
    require_descriptors(size * len(listeners) + 1)  # Gloo aborts the process if it cannot accept.
    for listener, rank in itertools.product(listeners, range(size)):
        host, _, port = listener.rpartition(":")
        with socket.create_connection((host, int(port)), _SECONDS_TO_GIVE_UP) as connection:
            connection.sendall(struct.pack("n", rank))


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
