"""The entry point that tells torch.distributed about "myext".

Every ``import torch`` runs it, so it imports nothing that torch has not loaded already.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, KeysView
from contextvars import ContextVar
from typing import Any

from torch_ext._backend import BACKEND_NAME
from torch_ext._compat.patch import Patch

ready_backend: ContextVar[Any] = ContextVar("ready_backend", default=None)
"""What the ranks of a shrink have already set up for the group that torch is making."""


class _Plugins(dict[str, Any]):
    """torch's table of plug-ins, made to work for "device:backend" strings up to torch 2.13.

    There a new group takes its default backend from the first of ``keys()``. Any plug-in leaves a "cpu:gloo"
    group without one, no plug-in gives a "cpu:myext" group gloo, and only a lower-case name is ever matched.
    So the answer has to depend on the group being made, which only the caller's frame tells.
    """

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        config: Any = sys._getframe(1).f_locals.get("backend_config")
        if not hasattr(config, "device_backend_map"):
            return super().keys()
        if BACKEND_NAME in config.device_backend_map.values():
            return {BACKEND_NAME: None}.keys()
        return {name: None for name in self if name != BACKEND_NAME.upper()}.keys()


def _create_backend(options: Any, backend_options: Any) -> Any:
    from torch_ext._backend.creator import create_backend

    return ready_backend.get() or create_backend(options, backend_options)


def _make_group(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """MYEXT_REPLACE may be set after `import torch`, and torch has no hook before it picks a backend."""
    if BACKEND_NAME in (*args, *kwargs.values()):
        from torch_ext._backend.device import disclaim_absent_gpus

        disclaim_absent_gpus()
    if not os.environ.get("MYEXT_REPLACE"):
        return make(*args, **kwargs)
    from torch_ext._backend.replacement import make_group

    return make_group(make, *args, **kwargs)


def register() -> None:
    """Makes "myext" a known backend name, and lets ``MYEXT_REPLACE`` take effect.

    ``import torch`` does this by itself, unless ``TORCH_DEVICE_BACKEND_AUTOLOAD=0`` is set. Calling it again
    is harmless.

    >>> import torch.distributed as dist, torch_ext
    >>> torch_ext.register()
    >>> "myext" in dist.Backend.backend_list
    True
    """
    from torch.distributed import Backend, distributed_c10d

    if BACKEND_NAME.upper() not in Backend._plugins:
        Backend.register_backend(BACKEND_NAME, _create_backend, extended_api=True, devices=["cpu", "cuda"])
        Patch(Backend, "_plugins", _Plugins(Backend._plugins)).apply()
        Patch.wrapping(distributed_c10d, "_new_process_group_helper", _make_group).apply()


def autoload() -> None:
    """`register`, for the end of ``import torch``, where an exception would break every program."""
    try:
        import torch.distributed

        if torch.distributed.is_available():
            register()
    except Exception:
        logging.getLogger("torch_ext").warning("myext: could not register the backend", exc_info=True)
