"""The entry point that tells torch.distributed about "myext".

Every ``import torch`` runs it, so it imports nothing that torch has not loaded already.
"""

from __future__ import annotations

import logging
from collections.abc import KeysView
from typing import Any

BACKEND_NAME = "myext"


class _Plugins(dict[str, Any]):
    """torch's table of plug-ins, in which ours can be looked up but is not listed.

    Up to 2.13, torch leaves a "cpu:gloo" group without a default backend as soon as ``keys()`` lists any
    plug-in. Merely installing this package must not do that to other programs.
    """

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return {name: None for name in self if name != BACKEND_NAME.upper()}.keys()


def _create_backend(options: Any, backend_options: Any) -> Any:
    from torch_ext.backend import create_backend

    return create_backend(options, backend_options)


def register() -> None:
    """Makes "myext" a known backend name. Calling it again is harmless.

    ``import torch`` does this by itself, unless ``TORCH_DEVICE_BACKEND_AUTOLOAD=0`` is set::

        torch_ext.register()
        torch.distributed.init_process_group("myext")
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
