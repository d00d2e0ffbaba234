"""An operator's arguments and results as fvcore's handles expect them: like TorchScript's values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat.tensors import is_dtensor, plain_tensors

_KINDS = {
    bool: "BoolType",
    int: "IntType",
    float: "FloatType",
    str: "StringType",
    list: "ListType",
    tuple: "TupleType",
    type(None): "NoneType",
}


@dataclass
class Type:
    _kind: str
    _sizes: list[int] | None = None
    _dtype: torch.dtype | None = None
    _elements: Sequence[Type] = ()

    def kind(self) -> str:
        return self._kind

    def sizes(self) -> list[int] | None:
        return None if self._sizes is None else list(self._sizes)

    def dim(self) -> int | None:
        return None if self._sizes is None else len(self._sizes)

    def dtype(self) -> torch.dtype | None:
        return self._dtype

    def elements(self) -> list[Type]:
        return list(self._elements)


@dataclass
class Node:
    """What made a value. Only a list's items and an operator's own arguments can be followed."""

    _kind: str
    _inputs: Sequence[Value] = ()

    def kind(self) -> str:
        return self._kind

    def inputs(self) -> Iterator[Value]:
        return iter(self._inputs)


@dataclass
class Value:
    _name: str
    _type: Type
    _constant: Any = None
    _node: Node = field(default_factory=lambda: Node("prim::Param"), repr=False)

    def debugName(self) -> str:
        return self._name

    def type(self) -> Type:
        return self._type

    def isCompleteTensor(self) -> bool:
        return self._type.dim() is not None

    def toIValue(self) -> Any:
        return self._constant

    def node(self) -> Node:
        return self._node


def get_shape(val: Any) -> list[int] | None:
    """The shape of an input or output that a handle gets, or None if it is not a tensor."""
    return val.type().sizes() if val.isCompleteTensor() else None


def local_part(tensor: Tensor) -> Tensor:
    """A DTensor's shard, or else the tensor."""
    return next(plain_tensors(tensor)) if is_dtensor(tensor) else tensor


def value_of(name: str, argument: Any) -> Value:
    """It holds no tensor, so that a count needs no more memory than the pass."""
    if isinstance(argument, Tensor):
        sizes = None if argument.is_nested else list(local_part(argument).shape)
        return Value(name, Type("TensorType", sizes, argument.dtype))
    if isinstance(argument, list | tuple):
        items = [value_of(f"{name}.{index}", item) for index, item in enumerate(argument)]
        constants = [item.toIValue() for item in items]
        kind = _KINDS[list if isinstance(argument, list) else tuple]
        return Value(
            name,
            Type(kind, _elements=[item.type() for item in items]),
            None if any(each is None for each in constants) else constants,
            Node("prim::ListConstruct", items),
        )
    return Value(name, Type(_KINDS.get(type(argument), "AnyType")), argument, Node("prim::Constant"))


def inputs_of(op: Any, named: dict[str, Any]) -> list[Value]:
    """In the order of the schema. A number that stands for a tensor, as in `x + 1`, has no dimensions."""
    values = []
    for formal in op._schema.arguments:
        value = value_of(formal.name, argument := named[formal.name])
        if isinstance(formal.type, torch.TensorType) and isinstance(argument, int | float | complex):
            value._type = Type("TensorType", [])
        values.append(value)
    return values


def outputs_of(kind: str, inputs: list[Value], results: Sequence[Any]) -> list[Value]:
    outputs = [value_of(f"output.{index}", result) for index, result in enumerate(results)]
    for output in outputs:
        output._node = Node(kind, inputs)
    return outputs
