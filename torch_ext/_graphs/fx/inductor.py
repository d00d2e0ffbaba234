"""Keeps inductor from moving calls past each other, and compute out from between a call and its wait.

Its custom passes cannot do that. They are settings of one thread, which a program's own would replace, and
they run after `reorder_for_locality` has moved the compute and after the scheduler has fixed what may fuse.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import comms, utils
from torch._inductor.dependencies import WeakDep
from torch.fx import Graph, GraphModule, Node

from torch_ext._graphs.adapters import hook
from torch_ext._graphs.fx.ops import OPS, ordered_op_in


def _pin_overlapped_compute(graph: Graph) -> None:
    """Makes each wait depend on what was computed since its start, and is used later."""
    nodes = list(graph.nodes)
    position = {node: index for index, node in enumerate(nodes)}
    for end, wait in enumerate(nodes):
        if ordered_op_in(wait) in (OPS.wait.default, OPS.wait_only.default):
            handle: Any = wait.args[2]
            overlapped = [
                node
                for node in nodes[position[handle] + 1 : end]
                if _is_compute(node) and any(position[user] > end for user in node.users)
            ]
            wait.update_arg(len(wait.args) - 1, overlapped or None)


def _is_compute(node: Node) -> bool:
    is_effect = any(each.target is torch.ops.higher_order.with_effects for each in node.all_input_nodes)
    return node.op == "call_function" and isinstance(node.meta.get("val"), Tensor) and not is_effect


def _optimise(optimise: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    _pin_overlapped_compute(gm.graph)
    return optimise(gm, *args, **kwargs)


def _is_ours(step: Any) -> bool:
    """`step` is one of the scheduler's nodes. Generated code has no op."""
    return getattr(getattr(getattr(step, "node", None), "op_overload", None), "namespace", None) == OPS.name


def _order(order: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
    """Inductor keeps our ops in order, and its collectives, but not the one kind against the other."""
    steps = order(*args, **kwargs)
    if any(map(_is_ours, steps)):
        previous: Any = None
        for step in steps:
            for buffer in previous.get_buffer_names() if previous else []:
                step.add_fake_dep(WeakDep(buffer, mutating_buf=step.get_name(), is_fake=True))
            if _is_ours(step) or utils.contains_collective(step) or utils.contains_wait(step):
                previous = step
    return steps


PATCHES = (
    # Its package does not have the module yet, when its import ends.
    hook(sys.modules["torch._inductor.compile_fx"], "post_grad_passes", _optimise),
    hook(comms, "decide_global_ordering_of_comms", _order),
)
