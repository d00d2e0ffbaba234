"""Lines of the user's code, as messages name them."""

import functools
import os
import sysconfig
from collections.abc import Iterable
from types import FrameType

import torch

import torch_ext
from torch_ext._graphs.calls.callers import frames

_TORCH, _OURS = os.path.dirname(torch.__file__), os.path.dirname(torch_ext.__file__)
_STDLIB = sysconfig.get_path("stdlib")


@functools.cache
def _is_users(file: str) -> bool:
    if file.startswith((_TORCH + os.sep, _OURS + os.sep, "<frozen")):
        return False
    return not file.startswith(_STDLIB) or "-packages" in file


def line_of(stack: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost lines that are not torch's, and the outermost: "model.py:7, from train.py:30"."""
    lines = [
        f"{frame.f_code.co_filename}:{line}" for frame, line in stack if _is_users(frame.f_code.co_filename)
    ]
    return ", from ".join(lines[:2] + lines[2:][-1:]) or "the function that setup returned"


def current_line() -> str:
    return line_of((frame, frame.f_lineno) for frame in frames())
