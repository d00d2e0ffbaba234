"""Tells which listening sockets are an engine's. Neither Gloo nor UCX says so itself."""

import os
from collections.abc import Callable
from typing import TypeVar

from torch_ext._build import loader

T = TypeVar("T")
_ATTEMPTS = 10


def chosen_interfaces() -> list[str]:
    return [name.strip() for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name.strip()]


def open_listening(create: Callable[[], T], count_listeners: Callable[[T], int]) -> tuple[T, list[str]]:
    """Returns what `create` made and where that listens. It tries again if another thread began to, too."""
    for _ in range(_ATTEMPTS):
        made, addresses = loader.load().call_noting_listeners(create)
        if len(addresses) <= count_listeners(made):
            break
    return made, sorted(addresses)
