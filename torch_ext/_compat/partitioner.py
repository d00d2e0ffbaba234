"""The stage of torch.compile that splits a differentiated graph into forward and backward."""

import sys
from collections.abc import Callable
from typing import Any

from torch_ext._compat.compilers import PARTITIONER
from torch_ext._compat.wrapping import wrap


def wrap_merging(wrapper: Callable[..., Any]) -> None:
    """Wraps the function that returns a copy of a graph, with equal nodes merged."""
    wrap(sys.modules[PARTITIONER], "fx_graph_cse", wrapper)


def wrap_saving_effects(wrapper: Callable[..., Any]) -> None:
    """Wraps the function that has the results of ordered ops saved, unless they are tagged "recompute"."""
    wrap(sys.modules[PARTITIONER], "force_save_effectful_ops", wrapper)
