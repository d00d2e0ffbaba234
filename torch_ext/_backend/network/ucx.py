"""Finds UCX, and opens it on the right devices."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from torch_ext._backend.build import loader
from torch_ext._backend.network.listeners import open_listening, require_descriptors
from torch_ext._backend.settings import chosen_interfaces
from torch_ext._compat import temporary

if TYPE_CHECKING:
    from torch_ext._C import UcxEngine

_SONAME = "libucp.so.0"
_OLDEST_VERSION = (1, 13)
_OWN_DESCRIPTORS, _LIKELY_PEERS = 16, 64
# UCX reads these as it loads, and has no other way to keep its hands off the program's signals.
_WHILE_LOADING = {"UCX_HANDLE_ERRORS": "none", "UCX_DEBUG_SIGNO": "0", "UCX_VFS_ENABLE": "n"}
# These modules start their GPU's driver as they load, whatever TLS says, and a forked child then has no GPU.
_WITHOUT_GPUS = {"UCX_MODULES": "^cuda,gda,rocm,ze"}
_DEFAULTS = {
    "TLS": "^sm,self,cuda,rocm",  # Only host memory crosses, and only between hosts.
    "TCP_CONN_NB": "y",  # A silent host must not block the caller.
    # With UCX's own sizes, large transfers take three times as long. 512k would spill into a ninth
    # packet of the largest size, and take a fifth longer.
    "TCP_TX_SEG_SIZE": "511k",
    "TCP_RX_SEG_SIZE": "511k",
    "TCP_TX_BUFS_GROW": "1",
    "TCP_RX_BUFS_GROW": "1",
}


@dataclass(frozen=True)
class Library:
    path: str
    version: tuple[int, ...]


@functools.cache
def find_library() -> Library:
    """The system's UCX comes first, since the wheel has no InfiniBand. Raises OSError if there is none."""
    wheel = importlib.util.find_spec("libucx")
    in_wheel = [str(Path(wheel.origin).with_name("lib") / _SONAME)] if wheel and wheel.origin else []
    # The choice of modules holds for all of the process's users of UCX, so it is only made while it matters.
    variables = _WHILE_LOADING if torch.cuda.is_initialized() else _WHILE_LOADING | _WITHOUT_GPUS
    unset = {name: value for name, value in variables.items() if name not in os.environ}
    for path in [_SONAME, *in_wheel]:
        with contextlib.suppress(OSError), temporary.environment(unset):
            library = Library(path, _version_of(ctypes.CDLL(path)))
            break
    else:
        raise OSError("UCX is not installed: pip install libucx-cu12")
    if library.version < _OLDEST_VERSION:
        raise OSError(f"UCX {spell(library.version)} is older than {spell(_OLDEST_VERSION)}")
    return library


def spell(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def open_engine(ranks: int) -> tuple["UcxEngine", list[str]]:
    """Returns an engine that is yet to be introduced to its peers, and where it listens."""
    library = find_library()
    # UCX does not recover from a connection that it has no descriptor to accept.
    require_descriptors(_OWN_DESCRIPTORS + 2 * min(ranks, _LIKELY_PEERS))
    devices = os.environ.get("UCX_NET_DEVICES") or ",".join(choose_devices())
    defaults = {**_DEFAULTS, "NET_DEVICES": devices, "RNDV_THRESH": rendezvous_threshold(devices)}
    if any(Path("/sys/class/net", device, "bridge").exists() for device in devices.split(",")):
        defaults["TCP_BRIDGE_ENABLE"] = "y"  # UCX hides them, so that "all" does not take in Docker's.
    settings = {name: value for name, value in defaults.items() if f"UCX_{name}" not in os.environ}
    settings["MAX_EAGER_RAILS"] = "1"  # More could change the order of notices.
    try:
        return open_listening(
            functools.partial(loader.load().UcxEngine, library.path, settings),
            lambda engine: sum(device.startswith("tcp/") for device in engine.devices),
        )
    except RuntimeError as error:
        raise OSError(f"UCX cannot open {devices}: {error}") from error


def choose_devices(sysfs: Path = Path("/sys/class")) -> list[str]:
    """The interfaces that Gloo would take, and their cards' RDMA ports; all ports if none was named."""
    named = chosen_interfaces()
    folders = [sysfs / "net" / name / "device" for name in named] or [sysfs]
    ports = sorted(port for folder in folders for port in folder.glob("infiniband/*/ports/*"))
    interfaces = named or [loader.load().interface_of_host_name()]
    return [*interfaces, *(f"{port.parent.parent.name}:{port.name}" for port in ports)]


def rendezvous_threshold(devices: str) -> str:
    """A rendezvous saves RDMA a copy. On TCP it saves none, and its handshake queues behind the data."""
    interfaces = {name for _, name in socket.if_nameindex()}
    return "inf" if interfaces.issuperset(devices.split(",")) else "256k"


def _version_of(library: ctypes.CDLL) -> tuple[int, ...]:
    parts = [ctypes.c_uint() for _ in range(3)]
    library.ucp_get_version(*map(ctypes.byref, parts))
    return tuple(part.value for part in parts)
