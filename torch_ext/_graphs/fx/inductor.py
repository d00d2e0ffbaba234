"""Keeps inductor from moving calls past each other, and compute out from between a call and its wait."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_ext._compat import inductor
from torch_ext._compat.compilers import ordered_op_in
from torch_ext._graphs.fx.ops import NAMESPACE, OPS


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
    is_effect = any(map(ordered_op_in, node.all_input_nodes))
    return node.op == "call_function" and isinstance(node.meta.get("val"), Tensor) and not is_effect


def _optimise(optimise: Callable[..., None], module: GraphModule, *args: Any, **kwargs: Any) -> None:
    _pin_overlapped_compute(module.graph)
    optimise(module, *args, **kwargs)


def _is_ours(step: Any) -> bool:
    return getattr(inductor.op_of(step), "namespace", None) == NAMESPACE


def _order(order: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
    """Inductor keeps our ops in order, and its collectives, but not the one kind against the other."""
    steps = order(*args, **kwargs)
    if any(map(_is_ours, steps)):
        previous = None
        for step in steps:
            if previous:
                inductor.run_after(step, previous)
            if _is_ours(step) or inductor.is_functional_collective_or_wait(step):
                previous = step
    return steps


def install() -> None:
    inductor.wrap_graph_passes(_optimise)
    inductor.wrap_ordering(_order)
