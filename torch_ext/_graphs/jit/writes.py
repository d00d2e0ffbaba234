"""Tells the graph which tensors a collective writes to, so that every replay starts from the same state."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._C import Node, Value, parse_schema

from torch_ext._compat.dispatch import tracer_paused
from torch_ext._graphs.jit import graph

_ACCUMULATING = {
    f"aten::{name}_" for name in ("add", "sub", "mul", "div", "addcmul", "index_add", "scatter_add")
}


def record_writes(written: Sequence[Tensor], *, overwritten: bool) -> None:
    """Call before the collective runs. `overwritten` says that it does not read what the tensors hold."""
    for tensor in written:
        chain = _alias_chain(graph.value_of(tensor))
        if chain[-1].node().kind() == "prim::Constant":
            _copy_constant_per_replay(chain, overwritten)
        graph.bind(tensor, graph.record("written_", tensor))


def hide_writes(function: Node, written: Sequence[Tensor]) -> None:
    """Keeps a Function's in-place arithmetic around a collective from being applied twice.

    The tracer records the inside of a Function too, and relies on it being dead code. A write to one of the
    Function's inputs is not dead, so point the inside at a copy.
    """
    for tensor in written:
        chain = _alias_chain(graph.value_of(tensor))
        if chain[-1].node().kind() == "prim::TracedAttr":
            continue  # Later updates of a buffer must reach the buffer.
        if source := next((value for value in chain if value in list(function.inputs())), None):
            copy = _clone_after(function, source)
            if source is chain[0]:
                graph.bind(tensor, copy)


def _alias_chain(value: Value) -> list[Value]:
    """`value`, then each value that it is a view or an in-place result of."""
    chain = [value]
    while True:
        node = chain[-1].node()
        if node.kind() == "prim::ListUnpack":
            node = node.input().node()
        if not _returns_alias(node):
            return chain
        chain.append(node.inputsAt(0))


def _returns_alias(node: Node) -> bool:
    if not node.kind().startswith(("aten::", "myext::")) or node.schema() == "(no schema)":
        return False
    schema = parse_schema(node.schema())
    return bool(schema.arguments) and schema.arguments[0].alias_info is not None


def _copy_constant_per_replay(chain: list[Value], overwritten: bool) -> None:
    """A constant is shared by all replays, and saving merges equal ones, so a collective must get a copy.

    The exception is a tensor from outside the traced code that is read first: it carries state in eager too.
    """
    constant: Any = chain[-1]
    original = constant.node().t("value")
    if len(chain) > 1 and _builds_literal(chain[-2].node()):
        if kinds := _ACCUMULATING.intersection(value.node().kind() for value in chain):
            raise RuntimeError(
                f"myext: a collective writes to a torch.tensor(...) that {min(kinds)} has changed. "
                "The tracer keeps that tensor as a constant, so replays would drift. "
                "Make it with torch.zeros or torch.full"
            )
        with tracer_paused():  # The collective is about to change the original.
            constant.node().t_("value", original.detach().clone())
    elif not overwritten or any(len(value.uses()) > (index > 0) for index, value in enumerate(chain)):
        return
    copy = _clone_after(constant.node(), constant)
    if graph.value_of(original) == constant:
        graph.bind(original, copy)


def _builds_literal(node: Node) -> bool:
    """Whether `node` is what torch.tensor and its relatives record after their data."""
    return node.kind() == "aten::lift_fresh" or node.schema().startswith("aten::to.device(")


def _clone_after(node: Any, value: Any) -> Value:
    """Inserts a clone of `value` after `node`, and makes the nodes that follow use it."""
    current = graph.current()
    memory_format = current.insertConstant(None)
    memory_format.node().moveAfter(node)
    clone = current.create("aten::clone", [value, memory_format], 1)
    clone.insertAfter(memory_format.node())
    clone.copyMetadata(node)
    value.replaceAllUsesAfterNodeWith(clone, clone.output().setType(value.type()))
    return clone.output()
