"""What a FLOP counter needs to know of an op, and of torch's own formulas."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator
from torch.utils import flop_counter

from torch_ext._compat.dispatch import keys_below_modes
from torch_ext._compat.modes import is_capturing
from torch_ext._costs.counter import op_families
from torch_ext._graphs.calls.callers import frames

# torch's formulas for these are right for plain dense operands. Those for attention are not: some take the
# length for the heads up to torch 2.13, and all refuse keys that samples share.
_RIGHT_IF_DENSE = ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm")
# DTensor tries each new op on tensors of the global shapes, to learn the shapes of its results.
_SHAPE_INFERENCE = "torch.distributed.tensor._sharding_prop"


@functools.cache
def name_of(op: Any) -> str:
    return f"higher_order::{op.name()}" if isinstance(op, HigherOrderOperator) else op._schema.name


def registered_formula(op: Any) -> Callable[..., int] | None:
    """From `register_flop_formula`: torch's own, or a user's."""
    return flop_counter.flop_registry.get(op if isinstance(op, HigherOrderOperator) else op.overloadpacket)


def is_right(formula: Callable[..., int] | None, op: Any, args: Sequence[Any]) -> bool:
    """Whether a registered formula can be trusted with this call. A user's always is."""
    if formula is None or formula.__module__ != flop_counter.__name__:
        return formula is not None
    return (
        getattr(op, "_opname", None) in _RIGHT_IF_DENSE
        and op._overloadname == "default"
        and all(_is_dense(arg) for arg in args if isinstance(arg, Tensor))
    )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.dtype != torch.float4_e2m1fn_x2


def arguments_by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    if isinstance(op, HigherOrderOperator):
        return inspect.signature(op.__call__).bind(*args, **kwargs).arguments
    return _defaults(op) | dict(zip(_defaults(op), args, strict=False)) | kwargs


@functools.cache
def _defaults(op: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def composite_kernel(op: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    """The kernel that would run, if it is made of other ops. `op.decompose` may pick one that would not."""
    if not _has_composite_kernel(op):
        return None
    backend = keys_below_modes(op, args).highestPriorityTypeId()
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), backend):
        return None
    nested = DispatchKey.CompositeImplicitAutogradNestedTensor  # type: ignore[attr-defined]
    is_nested = "Nested" in backend.name and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), nested)
    return functools.partial(op._op_dk, nested if is_nested else DispatchKey.CompositeImplicitAutograd)


@functools.cache
def _has_composite_kernel(op: Any) -> bool:
    return (
        not isinstance(op, HigherOrderOperator)
        and torch._C._dispatch_has_kernel(op.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), DispatchKey.CompositeImplicitAutograd)
    )


@functools.cache
def is_free(op: Any) -> bool:
    """Whether an op is not even worth listing, as a view is not."""
    if isinstance(op, HigherOrderOperator):
        return False
    return (
        op.is_view
        or torch.Tag.inplace_view in op.tags
        or op.namespace in op_families.UNLISTED_NAMESPACES
        or name_of(op) in op_families.UNLISTED
    )


def grouped_product_without_values(
    left: Tensor, right: Tensor, offs: Any = None, bias: Any = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """torch's meta kernel of `_grouped_mm` takes only bfloat16, unlike its real ones."""
    groups = [len(left if offs is None else offs)] if left.dim() == right.dim() else []
    return left.new_empty((*groups, left.size(-2), right.size(-1)), dtype=out_dtype)


def is_inferring_shapes() -> bool:
    """Whether torch runs the current op only to learn about it."""
    return is_capturing() or any(frame.f_globals.get("__name__") == _SHAPE_INFERENCE for frame in frames())
