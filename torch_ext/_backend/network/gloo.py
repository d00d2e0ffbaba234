"""Connects the ranks of a group through Gloo."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from concurrent import futures
from typing import TYPE_CHECKING, Any

from torch_ext._backend.bootstrap.channel import BootstrapChannel
from torch_ext._backend.bootstrap.rendezvous import Bootstrap
from torch_ext._backend.network.listeners import chosen_interfaces, open_listening, require_descriptors
from torch_ext._build import loader
from torch_ext._compat import backends

if TYPE_CHECKING:
    from torch_ext._C import NetworkEngine


def connect_gloo(bootstrap: Bootstrap) -> "NetworkEngine":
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

    listeners = {address for addresses in bootstrap.all_gather(listen) for address in addresses}
    gloo = bootstrap.together(lambda: _connect_all_pairs(bootstrap.channel, devices))
    native = loader.load()
    names = [f"tcp/{name}" for name in chosen_interfaces() or [native.interface_of_host_name()]]
    engine: NetworkEngine = native.GlooEngine(gloo, names)
    engine.close_on_fork(listeners)
    return engine


def _create_device(interface: str) -> Any:
    """Gloo's lazy connections would never be made for a receive from any rank."""
    try:
        if interface:
            return backends.Gloo.create_device(interface=interface, lazy_init=False)
        return backends.Gloo.create_default_device(lazy_init=False)
    except RuntimeError as error:
        raise OSError(f"Gloo cannot listen (GLOO_SOCKET_IFNAME={interface}): {error}") from error


def _connect_all_pairs(channel: BootstrapChannel, devices: list[Any]) -> Any:
    """Gloo waits for a dead rank for several timeouts, and nothing ends that wait. So a thread does it, which
    can be left behind, on a connection to the store that nobody else needs.
    """
    # The threads serve Gloo's own collectives, which go unused.
    options = backends.gloo_options(devices, channel.timeout, threads=1)
    store = channel.private_store("gloo").clone()  # type: ignore[attr-defined]
    outcome: futures.Future[Any] = futures.Future()

    def connect() -> None:
        try:
            outcome.set_result(backends.Gloo(store, channel.rank, len(channel.global_ranks), options))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=connect, name="myext-connect", daemon=True).start()
    channel.wait_for_all(lambda seconds: bool(futures.wait([outcome], seconds).done))
    return outcome.result()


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
