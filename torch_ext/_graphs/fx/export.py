"""Clears the way for non-strict torch.export, which would replace some collectives, and refuse the others."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler

from torch_ext._graphs.adapters import hook
from torch_ext._graphs.fx.reader import has_own_methods


def _override(
    override: Callable[..., Any], self: Any, func: Any, args: Any, kwargs: Any, *rest: Any, **named: Any
) -> Any:
    is_collective = getattr(func, "__module__", None) == dist.distributed_c10d.__name__
    if is_collective and not has_own_methods([*args, *kwargs.values()]):
        return func, args, kwargs
    return override(self, func, args, kwargs, *rest, **named)


PATCHES = (hook(_NonStrictTorchFunctionHandler, "_override", _override),)
