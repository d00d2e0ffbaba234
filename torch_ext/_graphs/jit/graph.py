"""Adds nodes to the graph that the calling thread is tracing."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import ListType, Node, Value

from torch_ext._compat.dispatch import schema_of

_bindings: Any = torch._C  # Its stubs leave most of the tracer out.


def current() -> Any:
    """The Graph being traced, or None."""
    state = _bindings._get_tracing_state()
    return state.graph() if state else None


def bind(tensor: Tensor, value: Value) -> None:
    """Makes later uses of `tensor` read `value`."""
    value.inferTypeFrom(tensor)
    _bindings._set_value_trace(tensor, value)


def value_of(operand: Any) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Tensor):
        return _bindings._get_value_trace(operand)
    if isinstance(operand, list | tuple):
        return _list(operand, ListType.ofInts())
    return current().insertConstant(operand)


def tensor_list(tensors: Sequence[Tensor]) -> Value:
    return _list(tensors, ListType.ofTensors())


def _list(items: Sequence[Any], list_type: ListType) -> Value:
    return _node("prim::ListConstruct", items, 1).output().setType(list_type)


def _node(kind: str, arguments: Iterable[Any], outputs: int) -> Node:
    graph = current()
    return graph.insertNode(graph.create(kind, [value_of(argument) for argument in arguments], outputs))


def record_node(name: str, *arguments: Any) -> Node:
    """Records `myext::name` without running it."""
    returns = schema_of(getattr(torch.ops.myext, name).default).returns
    node = _node(f"myext::{name}", arguments, len(returns))
    if returns:
        node.output().setType(returns[0].type)
    return node


def record(name: str, *arguments: Any) -> Any:
    """Likewise, and returns its output Value if it has one."""
    return next(record_node(name, *arguments).outputs(), None)


def bind_list(tensors: Sequence[Tensor], values: Value) -> None:
    unpacked = _node("prim::ListUnpack", [values], len(tensors))
    for tensor, value in zip(tensors, unpacked.outputs(), strict=True):
        bind(tensor, value)


def keep_alive(values: Iterable[Tensor | Value]) -> None:
    """Stops dead-code elimination from dropping the work behind `values`, in a graph that is only counted.

    fvcore and mmengine skip prim:: nodes, so they need no telling, and Print is one with a side effect.
    """
    _node("prim::Print", values, 0)


def bind_unknown(tensor: Tensor) -> None:
    """Gives `tensor` a shape but no origin, in a graph that is only counted."""
    bind(tensor, _node("prim::Uninitialized", [], 1).output())


def open_function() -> Node | None:
    """The node of the autograd.Function whose forward is running: it gets its outputs on return."""
    return next((node for node in current().findAllNodes("prim::PythonOp") if node.outputsSize() == 0), None)
