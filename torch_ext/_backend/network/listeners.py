"""What both engines need in order to listen."""

import contextlib
import os
from collections.abc import Callable
from typing import TypeVar

from torch_ext._backend.build import loader

T = TypeVar("T")
_ATTEMPTS = 10


def require_descriptors(count: int) -> None:
    with contextlib.ExitStack() as files:
        for _ in range(count):
            files.enter_context(open(os.devnull, "rb", buffering=0))


def open_listening(create: Callable[[], T], count_listeners: Callable[[T], int]) -> tuple[T, list[str]]:
    """Returns what `create` made and where that listens, which neither Gloo nor UCX tells.

    It tries again if another thread has begun to listen meanwhile.
    """
    for _ in range(_ATTEMPTS):
        made, addresses = loader.load().call_noting_listeners(create)
        if len(addresses) <= count_listeners(made):
            break
    return made, sorted(addresses)
