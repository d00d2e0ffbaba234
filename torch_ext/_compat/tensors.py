"""Tensors that wrap others, and tensors that hold no values."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor


def is_wrapper(tensor_type: type) -> bool:
    """As are DTensor, jagged tensors and the results of functional collectives."""
    return hasattr(tensor_type, "__tensor_flatten__")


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


def is_freed(tensor: Tensor) -> bool:
    """FSDP keeps views of gathered weights whose memory it has given back. Reading one would crash."""
    return tensor.layout == torch.strided and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def is_leaf(tensor: Tensor) -> bool:
    """`tensor.is_leaf` raises for some views whose base has been written since."""
    return not (tensor._base is not None and tensor._base.requires_grad) and tensor.is_leaf


def values_and_indices(tensor: Tensor) -> list[Tensor]:
    """A sparse tensor need not be coalesced. A dense one is all values."""
    return [tensor._values(), tensor._indices()] if tensor.is_sparse else [tensor]


def keeping_version(tensor: Tensor) -> AbstractContextManager:
    """Hides the writes inside the block from a backward pass that has saved `tensor`."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)
