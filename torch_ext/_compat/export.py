"""The inside of torch.export."""

import sys
from collections.abc import Callable
from typing import Any

from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch.export import exported_program

from torch_ext._compat.compilers import EXPORT
from torch_ext._compat.wrapping import wrap


def wrap_exporting(wrapper: Callable[..., Any]) -> None:
    """Wraps the functions behind `export` and `run_decompositions`."""
    wrap(sys.modules[EXPORT], "_export", wrapper)
    wrap(exported_program, "_decompose_exported_program", wrapper)


def wrap_override(wrapper: Callable[..., Any]) -> None:
    """Wraps the method by which non-strict export picks a function to run in place of the one called."""
    wrap(_NonStrictTorchFunctionHandler, "_override", wrapper)
