"""The entry point that tells torch.distributed about "myext".

Every ``import torch`` runs it, so it imports nothing that torch has not loaded already.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import KeysView
from typing import Any

BACKEND_NAME = "myext"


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

    return create_backend(options, backend_options)


def register() -> None:
    """Makes "myext" a known backend name. Calling it again is harmless.

    ``import torch`` does this by itself, unless ``TORCH_DEVICE_BACKEND_AUTOLOAD=0`` is set.

    >>> import torch.distributed as dist, torch_ext
    >>> torch_ext.register()
    >>> "myext" in dist.Backend.backend_list
    True
    """
    from torch.distributed import Backend

    if BACKEND_NAME.upper() not in Backend._plugins:
        Backend._plugins = _Plugins(Backend._plugins)
        Backend.register_backend(BACKEND_NAME, _create_backend, extended_api=True, devices=["cpu", "cuda"])


def autoload() -> None:
    """`register`, for the end of ``import torch``, where an exception would break every program."""
    try:
        import torch.distributed

        if torch.distributed.is_available():
            register()
    except Exception:
        logging.getLogger("torch_ext").warning("myext: could not register the backend", exc_info=True)
