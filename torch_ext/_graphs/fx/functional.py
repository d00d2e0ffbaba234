"""The calls that torch itself turns into functional collectives. Inductor's passes know only those."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat import functional
from torch_ext._graphs.calls.call import Call

MARK = "myext_call"
"""In a node's custom metadata: this functional collective stands for a call that eager makes."""
_aten: Any = torch.ops.aten


def as_functional(call: Call, emit: Callable[..., Any]) -> list[Tensor] | None:
    """Emits `call` and returns the values of its outputs, or does nothing if it has no functional form."""
    if call.async_op or call.timeout_ms >= 0 or call.factor is not None or not (call.inputs and call.outputs):
        return None
    output, source = call.outputs[0], call.inputs[0]
    size, reduce_op = call.group.size(), call.reduce_op.lower()

    def collective(name: str, tensor: Tensor, *arguments: Any) -> Tensor:
        if name != "all_reduce":  # That one makes a contiguous copy anyway.
            tensor = emit(_aten.contiguous.default, tensor)
        op = getattr(torch.ops._c10d_functional, name).default
        return emit(functional.WAIT_TENSOR, emit(op, tensor, *arguments, call.group.group_name))

    def splits(tensor: Tensor, given: Sequence[int]) -> Sequence[int]:
        if given or isinstance(tensor.shape[0], int):
            return given or [tensor.shape[0] // size] * size
        return [emit(_aten.sym_size.int, emit(_aten.unflatten.int, tensor, 0, [size, -1]), 1)] * size

    match call.form.name:
        case "all_reduce":
            return [collective("all_reduce", source, reduce_op)]
        case "all_gather" if len(call.outputs) == size and all(
            _are_equal(part.shape, source.shape) for part in call.outputs
        ):
            stacked = collective("all_gather_into_tensor", emit(_aten.unsqueeze.default, source, 0), size)
            return emit(_aten.unbind.int, stacked)
        case "all_gather_single" if _is_concatenation(output, source, size):
            return [collective("all_gather_into_tensor", source, size)]
        case "reduce_scatter_single" if _is_concatenation(source, output, size):
            return [collective("reduce_scatter_tensor", source, reduce_op, size)]
        case "all_to_all_single" if (
            output.dim() and source.dim() and _are_equal(output.shape[1:], source.shape[1:])
        ):
            sizes = splits(output, call.output_splits), splits(source, call.input_splits)
            return [emit(_aten.view_as.default, collective("all_to_all_single", source, *sizes), output)]
    return None


def _are_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    # Importing it takes a second, which only a program that compiles has spent already.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return len(first) == len(second) and all(
        guard_or_false(a == b) for a, b in zip(first, second, strict=True)
    )


def _is_concatenation(whole: Tensor, part: Tensor, count: int) -> bool:
    return part.dim() > 0 and _are_equal(whole.shape, (count * part.shape[0], *part.shape[1:]))
