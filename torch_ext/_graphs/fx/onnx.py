"""Says why a model with a collective has no ONNX form, where torch would ask the user to report a bug."""

import sys
from collections.abc import Callable
from typing import Any

from torch_ext._graphs.adapters import hook
from torch_ext._graphs.calls.callers import ONNX_REFUSAL
from torch_ext._graphs.fx import proxy


def _export(export: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = proxy.traced.calls
    try:
        return export(*args, **kwargs)  # It succeeds if the caller has given translations for the ops.
    except Exception:
        if proxy.traced.calls == before:
            raise
    raise RuntimeError(ONNX_REFUSAL)


PATCHES = (hook(sys.modules["torch.onnx._internal.exporter._core"], "export", _export),)
