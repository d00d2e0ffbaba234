"""Keeps torch.compile from merging or repeating calls when it differentiates: the other ranks would not."""

import operator
from collections.abc import Callable
from typing import Any

from torch._functorch import partitioners
from torch._functorch._aot_autograd.runtime_wrappers import FakifiedOutWrapper
from torch.fx import Graph, GraphModule, Node

from torch_ext._graphs.adapters import hook
from torch_ext._graphs.fx.functional import MARK
from torch_ext._graphs.fx.ops import ordered_op_in


def _merge_all_but_calls(merge: Callable[..., Graph], fx_g: Graph, *args: Any, **kwargs: Any) -> Graph:
    for number, node in enumerate(fx_g.nodes):
        if node.op == "call_function" and MARK in node.meta.get("custom", ()):
            node.update_kwarg(MARK, number)
    merged = merge(fx_g, *args, **kwargs)
    for node in (*fx_g.nodes, *merged.nodes):
        if MARK in node.kwargs:
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != MARK}
    return merged


def _save_results(save: Callable[..., Any], joint_module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Under a checkpoint, backward would repeat a recv whose result it needs, but not the peer's send."""
    for node in joint_module.graph.nodes:
        if ordered_op_in(node):
            _never_recompute(node)
    return save(joint_module, *args, **kwargs)


def _never_recompute(node: Node) -> None:
    node.meta.pop("recompute", None)
    for user in node.users:
        if user.target is operator.getitem:
            _never_recompute(user)


def _hide_tokens(post_compile: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """DDP's optimiser runs each part of a split graph once on fakes, and then gets the tokens as outputs."""
    count = len(getattr(kwargs.get("runtime_metadata"), "tokens", ()))
    tokens = getattr(self, "out_metas", [])[:count]
    if tokens and all(getattr(token, "shape", None) == (0,) for token in tokens):
        self.out_metas, self.fwd_output_strides = self.out_metas[count:], self.fwd_output_strides[count:]
    return post_compile(self, *args, **kwargs)


PATCHES = (
    # It has the results of ordered ops saved, unless they are tagged "recompute".
    hook(partitioners, "force_save_effectful_ops", _save_results),
    hook(partitioners, "fx_graph_cse", _merge_all_but_calls),
    hook(FakifiedOutWrapper, "post_compile", _hide_tokens),
)
