"""torch's functional collectives."""

import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

MODULE = "torch.distributed._functional_collectives"
NAMESPACE = "_c10d_functional"
WAIT_TENSOR = torch.ops._c10d_functional.wait_tensor.default
# Defined only once the module is imported.
WRAP_TENSOR = "_c10d_functional::_wrap_tensor_autograd"


def _find_ops() -> Iterator[OpOverload]:
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, short_name = name.partition("::")
        if namespace in (NAMESPACE, "_c10d_functional_autograd", "_dtensor") and "." not in short_name:
            op = getattr(getattr(torch.ops, namespace), short_name).default
            if any(argument.name == "group_name" for argument in op._schema.arguments):
                yield op


FUNCTIONAL_OPS = frozenset(_find_ops())


def op_named(name: str) -> OpOverload:
    return getattr(torch.ops._c10d_functional, name).default


def register_gradients() -> None:
    importlib.import_module(MODULE)


def wrap_tensor(tensor: Tensor) -> Any:
    """An AsyncCollectiveTensor, which waits at its first use."""
    return torch.ops._c10d_functional._wrap_tensor_autograd(tensor)


def wrap_chunk_cat(wrap: Callable[[Callable[[Tensor, int, int], Tensor]], Any]) -> None:
    """Replaces the helper that ends an all_gather along another dimension with `wrap(helper)`."""
    module: Any = sys.modules[MODULE]
    module._maybe_view_chunk_cat = wrap(module._maybe_view_chunk_cat)


def is_dtensor(tensor: Tensor) -> bool:
    """Importing the class would take a second."""
    return hasattr(tensor, "_local_tensor")
