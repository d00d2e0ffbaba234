"""The dispatcher: ops and their schemas, keys, and modes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["OpOverload", "tree_leaves", "tree_map_only"]

TorchDispatchMode = _python_dispatch.TorchDispatchMode
current_mode = _python_dispatch._get_current_dispatch_mode
mode_stack = _python_dispatch._get_current_dispatch_mode_stack
pop_mode = _python_dispatch._pop_mode
push_mode = _python_dispatch._push_mode

CPU_KEYS = DispatchKeySet(DispatchKey.CPU)
_TRACER = torch._C._dispatch_key_parse("Tracer")  # type: ignore[arg-type]


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def short_name(op: OpOverload) -> str:
    """As in "add" for aten::add.Tensor."""
    return op._opname


def takes_numbers_as_tensors(op: OpOverload) -> bool:
    return torch._C._should_allow_numbers_as_tensors(op._opname)


def tracer_key_included() -> AbstractContextManager:
    return torch._C._SetExcludeDispatchKeyGuard(_TRACER, False)


def keys_below_modes(op: OpOverload, arguments: Any) -> DispatchKeySet:
    if op.has_kernel_for_dispatch_key(DispatchKey.BackendSelect):
        return DispatchKeySet(DispatchKey.BackendSelect)
    keys = DispatchKeySet(DispatchKey.Undefined)
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, Tensor):
            keys |= torch._C._dispatch_keys(leaf)
    return keys & torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)


@contextmanager
def outside_all_modes() -> Iterator[None]:
    """Ops inside the block run as in eager, and no tracer sees them."""
    keys = DispatchKeySet(DispatchKey.Functionalize) | DispatchKeySet(DispatchKey.PreDispatch)
    with (
        torch._C.DisableTorchFunction(),
        _python_dispatch._disable_current_modes(),
        torch._C._ExcludeDispatchKeyGuard(keys),
    ):
        yield
