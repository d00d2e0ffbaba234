"""The dispatcher: ops and their schemas, keys, and modes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._library.utils import lookup_op
from torch._ops import OpOverload
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_ext._compat.tensors import tensors_in

__all__ = ["OpOverload", "lookup_op", "tree_leaves", "tree_map_only"]

TorchDispatchMode = _python_dispatch.TorchDispatchMode
mode_stack = _python_dispatch._get_current_dispatch_mode_stack


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def arguments_by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The dispatcher leaves out trailing arguments that have their default value."""
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False), **kwargs)


def short_name(op: OpOverload) -> str:
    """As in "add" for aten::add.Tensor."""
    return op._opname


@contextmanager
def tracer_paused() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    if state is None:  # Setting the state asserts inside a dispatch mode.
        yield
        return
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def keys_below_modes(op: OpOverload, arguments: Any) -> DispatchKeySet:
    if op.has_kernel_for_dispatch_key(DispatchKey.BackendSelect):
        return DispatchKeySet(DispatchKey.BackendSelect)
    keys = DispatchKeySet(DispatchKey.Undefined)
    for tensor in tensors_in(arguments):
        keys |= torch._C._dispatch_keys(tensor)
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
