"""The entry point that tells torch.distributed about "myext".

Every ``import torch`` runs it, so it imports nothing that torch has not loaded already.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch_ext._backend import plugins

BACKEND_NAME = "myext"

ready_backend: ContextVar[Any] = ContextVar("ready_backend", default=None)
"""What the ranks of a shrink have already set up for the group that torch is making."""


def _create_backend(options: Any, backend_options: Any) -> Any:
    from torch_ext._backend.creator import create_backend

    return ready_backend.get() or create_backend(options, backend_options)


def _make_group(backend: str, make: Callable[[str], Any], is_first_rank: bool) -> Any:
    if backend == BACKEND_NAME:
        from torch_ext._backend.device import disclaim_absent_gpus

        disclaim_absent_gpus(BACKEND_NAME)
    if not os.environ.get("MYEXT_REPLACE"):
        return make(backend)
    from torch_ext._backend.replacement import make_group

    return make_group(BACKEND_NAME, backend, make, is_first_rank)


def register() -> None:
    """Makes "myext" a known backend name, and lets ``MYEXT_REPLACE`` take effect.

    ``import torch`` does this by itself, unless ``TORCH_DEVICE_BACKEND_AUTOLOAD=0`` is set. Calling it again
    is harmless.

    >>> import torch.distributed as dist, torch_ext
    >>> torch_ext.register()
    >>> "myext" in dist.Backend.backend_list
    True
    """
    plugins.register_once(BACKEND_NAME, _create_backend, _make_group)


def autoload() -> None:
    """`register`, for the end of ``import torch``, where an exception would break every program."""
    try:
        import torch.distributed

        if torch.distributed.is_available():
            register()
    except Exception:
        logging.getLogger("torch_ext").warning("myext: could not register the backend", exc_info=True)
