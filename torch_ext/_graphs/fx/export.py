"""Clears the way for torch.export, whose collectives `proxy` and `dynamo` capture."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_ext._compat.export import wrap_exporting, wrap_override
from torch_ext._compat.modes import modes_lifted
from torch_ext._graphs.fx.reader import has_own_methods


def _override(override: Callable[..., Any], mode: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Non-strict export would replace some collectives itself, and refuse their other forms."""
    is_collective = getattr(function, "__module__", None) == dist.distributed_c10d.__name__
    if is_collective and not has_own_methods([*args, *kwargs.values()]):
        return function, args, kwargs
    return override(mode, function, args, kwargs)


def install(dry_run_mode: type) -> None:
    def export_without_answers(export: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with modes_lifted(dry_run_mode):  # It runs on fake tensors, so a dry run has nothing to answer.
            return export(*args, **kwargs)

    wrap_exporting(export_without_answers)
    wrap_override(_override)
