"""Tensors in containers, tensors that wrap others, and tensors that hold no values."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor


def tensors_in(*values: Any) -> Iterator[Tensor]:
    """As tree_leaves would find them in an op's arguments or a state dict, in a fraction of its time."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)
        elif isinstance(value, Mapping):
            yield from tensors_in(*value.values())


def is_wrapper(tensor_type: type) -> bool:
    """As are DTensor, jagged tensors and the results of functional collectives."""
    return hasattr(tensor_type, "__tensor_flatten__")


def is_dtensor(tensor: Tensor) -> bool:
    """Importing the class would take a second."""
    return hasattr(tensor, "_local_tensor")


def plain_tensors(tensor: Any) -> Iterator[Tensor]:
    """`tensor` itself, or those that it wraps."""
    if not is_wrapper(type(tensor)):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), Tensor):
            yield from plain_tensors(inner)


def has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and not isinstance(tensor, FakeTensor)


def values_and_indices(tensor: Tensor) -> list[Tensor]:
    """A sparse tensor need not be coalesced. A dense one is all values."""
    return [tensor._values(), tensor._indices()] if tensor.is_sparse else [tensor]
