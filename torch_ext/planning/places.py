"""Ranks and lines of the user's code, as messages name them."""

import functools
import itertools
import os
import sysconfig
from collections.abc import Iterable, Sequence
from types import FrameType

import torch

from .._intercept.callers import frames

_TORCH, _OURS = os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__))
_MOST_RUNS = 8


@functools.cache
def _is_users(file: str) -> bool:
    if file.startswith((_TORCH + os.sep, _OURS + os.sep, "<frozen")):
        return False
    return not file.startswith(sysconfig.get_path("stdlib")) or "-packages" in file


def place_of(stack: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost lines that are not torch's, and the outermost: "model.py:7, from train.py:30"."""
    lines = [
        f"{frame.f_code.co_filename}:{line}" for frame, line in stack if _is_users(frame.f_code.co_filename)
    ]
    return ", from ".join(lines[:2] + lines[2:][-1:]) or "the function that setup returned"


def current_place() -> str:
    return place_of((frame, frame.f_lineno) for frame in frames())


def spell(ranks: Sequence[int]) -> str:
    """As in "rank 2", "ranks 0-3, 7" or "ranks 0, 8, ..., 56"."""
    strides = {b - a for a, b in itertools.pairwise(ranks)}
    if len(ranks) > 4 and len(strides) == 1 and strides != {1}:
        return f"ranks {ranks[0]}, {ranks[1]}, ..., {ranks[-1]}"
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda at: at[1] - at[0])
    ]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MOST_RUNS]]
    more = sum(map(len, runs[_MOST_RUNS:]))
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(parts)}{f' and {more} more' if more else ''}"
