"""The inside of inductor."""

import sys
from collections.abc import Callable
from typing import Any

from torch._inductor import comms, utils
from torch._inductor.dependencies import WeakDep

from torch_ext._compat.compilers import INDUCTOR
from torch_ext._compat.wrapping import wrap


def wrap_graph_passes(wrapper: Callable[..., Any]) -> None:
    """Wraps the function that optimises a forward or a backward GraphModule in place."""
    wrap(sys.modules[INDUCTOR], "post_grad_passes", wrapper)


def wrap_ordering(wrapper: Callable[..., Any]) -> None:
    """Wraps the function that fixes the order of the collectives among the scheduler's nodes."""
    wrap(comms, "decide_global_ordering_of_comms", wrapper)


def op_of(step: Any) -> Any:
    """The op that one of the scheduler's nodes calls, or None for generated code."""
    return getattr(step.node, "op_overload", None)


def is_functional_collective_or_wait(step: Any) -> bool:
    return utils.contains_collective(step) or utils.contains_wait(step)


def run_after(step: Any, earlier: Any) -> None:
    for buffer in earlier.get_buffer_names():
        step.add_fake_dep(WeakDep(buffer, mutating_buf=step.get_name(), is_fake=True))
