"""Counts the ops that really run on this rank, at the dispatcher, on real, meta or fake tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_ext._compat.modes import Mode
from torch_ext._compat.tensors import has_values, is_wrapper
from torch_ext._costs.counter import op_families, torch_ops
from torch_ext._costs.counter.formulas import PER_ELEMENT, PRODUCTS, OpCall

_GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default


@dataclass(frozen=True)
class Cost:
    """FLOPs, two per multiply-add."""

    products: int
    """Matrix products, convolutions, attention, and whatever has a registered formula: what MFU counts."""
    per_element: int
    """Norms, pooling and resampling."""


class OpCounter(Mode):
    """Calls `record` with the name and the cost of each op. The cost is None if no formula gives it."""

    def __init__(self, record: Callable[[str, Cost | None], None]) -> None:
        super().__init__()
        self._record = record

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(map(is_wrapper, types)):
            return NotImplemented  # DTensor and its kin go first, and the ops on their shards come back here.
        if parts := parts_of(func, args):
            with self:
                return parts(*args, **kwargs)
        return self.run(func, args, kwargs)

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], operator: str = "") -> Any:
        lacks_kernel = op is _GROUPED_PRODUCT and not has_values(args[0])
        result = (torch_ops.grouped_product_without_values if lacks_kernel else op)(*args, **kwargs)
        is_free = torch_ops.is_free(op) and not torch_ops.registered_formula(op)
        if not is_free and not torch_ops.is_inferring_shapes():
            self._record(torch_ops.name_of(op), cost_of(op, args, kwargs, result, operator))
        return result


# Their kernels are composite only in name: they call no op that has a formula.
_NEVER_SPLIT = {name for name in op_families.MATMULS if "fbgemm" in name}


def parts_of(op: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    """The kernel to count in place of an op that is made of others.

    Autograd splits such an op before a mode sees it, but not under inference_mode.
    """
    has_formula = torch_ops.registered_formula(op) or torch_ops.name_of(op) in _NEVER_SPLIT
    return None if has_formula else torch_ops.composite_kernel(op, args)


def cost_of(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, operator: str = ""
) -> Cost | None:
    """`operator` is what the program called, if that is known: the op may be one of its parts."""
    name, registered = torch_ops.name_of(op), torch_ops.registered_formula(op)
    if (name in PRODUCTS or name in PER_ELEMENT) and not torch_ops.is_right(registered, op, args):
        first = result[0] if isinstance(result, tuple) else result
        call = OpCall(args, torch_ops.arguments_by_name(op, args, kwargs), first, operator)
        counts = [table[name](call) if name in table else None for table in (PRODUCTS, PER_ELEMENT)]
        if counts != [None, None]:
            return Cost(*(2 * int(count or 0) for count in counts))
    return Cost(int(registered(*args, **kwargs, out_val=result)), 0) if registered else None
