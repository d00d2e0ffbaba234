"""Keeps torch.compile from merging or repeating calls when it differentiates: the other ranks would not."""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node

from torch_ext._compat.compilers import ordered_op_in
from torch_ext._compat.partitioner import wrap_merging, wrap_saving_effects
from torch_ext._graphs.fx.functional import MARK
from torch_ext._graphs.fx.ops import NAMESPACE


def _merge_all_but_calls(merge: Callable[..., Graph], graph: Graph, *args: Any, **kwargs: Any) -> Graph:
    for number, node in enumerate(graph.nodes):
        if node.op == "call_function" and MARK in node.meta.get("custom", ()):
            node.update_kwarg(MARK, number)
    merged = merge(graph, *args, **kwargs)
    for node in (*graph.nodes, *merged.nodes):
        if MARK in node.kwargs:
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != MARK}
    return merged


def _save_results(save: Callable[[GraphModule], None], module: GraphModule) -> None:
    """Under a checkpoint, backward would repeat a recv whose result it needs, but not the peer's send."""
    for node in module.graph.nodes:
        if getattr(ordered_op_in(node), "namespace", None) == NAMESPACE:
            _never_recompute(node)
    save(module)


def _never_recompute(node: Node) -> None:
    node.meta.pop("recompute", None)
    for user in node.users:
        if user.target is operator.getitem:
            _never_recompute(user)


def install() -> None:
    wrap_saving_effects(_save_results)
    wrap_merging(_merge_all_but_calls)
