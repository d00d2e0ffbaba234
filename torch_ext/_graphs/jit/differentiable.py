"""Records the collectives that have gradients: the functional ones, and torch.distributed.nn.functional.

A replay calls the same collective with the same arguments, so torch supplies the gradient as in eager.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.library import Library

from torch_ext._compat import functional
from torch_ext._compat.dispatch import OpOverload, arguments_by_name, short_name, tracer_paused, tree_map_only
from torch_ext._compat.functional import FUNCTIONAL_OPS
from torch_ext._compat.groups import default_group, group_named
from torch_ext._compat.imports import when_imported
from torch_ext._compat.patch import Patch
from torch_ext._compat.tensors import tensors_in
from torch_ext._graphs.calls.call import factor_as_tensor
from torch_ext._graphs.jit import graph, kernels
from torch_ext._graphs.jit.callers import is_counting
from torch_ext._graphs.jit.nn_functional import NN_FUNCTIONAL, NN_FUNCTIONS
from torch_ext._graphs.jit.writes import hide_writes, record_writes

_POINT_TO_POINT = ("isend", "irecv", "batch_p2p_ops")


class _GroupName:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group


def _encode(args: Sequence[Any]) -> tuple[list[Tensor], dist.ProcessGroup, str]:
    """Splits `args` into the tensors, the group, and JSON with a marker in the place of each."""
    tensors: list[Tensor] = []
    group = default_group()

    def marker(value: Any) -> Any:
        nonlocal group
        match value:
            case Tensor():
                tensors.append(value)
                return {"tensor": len(tensors) - 1}
            case _GroupName():
                group = value.group
                return {"group": "name"}
            case dist.ProcessGroup():
                group = value
                return {"group": "object"}
            case dist.ReduceOp.RedOpType():
                return {"reduce_op": value.name, "factor": None}
            case dist.ReduceOp():
                kind, factor = cast(tuple[Any, Any], value.__getstate__())
                with tracer_paused():
                    factor = factor_as_tensor(factor) if kind.name == "PREMUL_SUM" else None
                return {"reduce_op": kind.name, "factor": factor}
        raise TypeError(f"myext: cannot trace a collective with an argument of type {type(value).__name__}")

    arguments = json.dumps(args, default=marker)
    return tensors, group, arguments


def _trace(name: str, args: Sequence[Any], written: list[Tensor], collective: Callable[[], Any]) -> Any:
    if function := graph.open_function():
        hide_writes(function, written)
        return _of_unknown_origin(kernels.run_untraced(collective), args)
    if is_counting():
        graph.keep_alive(tensors_in(args))
        return _of_unknown_origin(kernels.run_untraced(collective), args)
    tensors, group, arguments = _encode(args)
    group_value = kernels.record_group(group)
    record_writes(written, overwritten=False)
    outputs = graph.record("differentiable", name, graph.tensor_list(tensors), group_value, arguments)
    result = kernels.run_untraced(collective)
    graph.bind_list(list(tensors_in(result)), outputs)
    return result


def _of_unknown_origin(result: Any, args: Sequence[Any]) -> Any:
    given = {id(tensor) for tensor in tensors_in(args)}
    for tensor in tensors_in(result):
        if id(tensor) not in given:
            graph.bind_unknown(tensor)
    return result


def _trace_functional(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if short_name(op) in _POINT_TO_POINT and kernels.is_recorded():
        raise RuntimeError(
            f"myext: {op.name()} is torch.compile's form of send and recv, and cannot be traced. "
            "Use dist.isend, dist.irecv or dist.batch_isend_irecv"
        )
    named = arguments_by_name(op, args, kwargs)
    group = named["group_name"]
    if isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    named["group_name"] = _GroupName(group_named(group) if isinstance(group, str) else group)
    written = list(tensors_in(named.get("out", args[0] if short_name(op).endswith("_") else [])))
    return _trace(op.name(), list(named.values()), written, lambda: op(*args, **kwargs))


def _trace_wait(tensor: Tensor) -> Tensor:
    value = graph.record("wait_tensor", tensor) if kernels.is_recorded() else graph.value_of(tensor)
    result = kernels.run_untraced(functional.WAIT_TENSOR, tensor)
    graph.bind(result, value)
    return result


def _trace_wrap(tensor: Tensor) -> Tensor:
    """Eager defers the wait to the first use of the wrapper. A graph has no wrappers, so it waits here."""
    tensor = _trace_wait(tensor)
    with tracer_paused():
        wrapper = torch.ops._c10d_functional._wrap_tensor_autograd(tensor)
    for alias in (wrapper, wrapper.elem):
        graph.bind(alias, graph.value_of(tensor))
    return wrapper


def _chunk_cat(original: Callable[..., Tensor], gathered: Tensor, group_size: int, gather_dim: int) -> Tensor:
    """all_gather along another dimension ends in this helper, which asserts on traced sizes."""
    if torch.jit.is_tracing():
        return torch.cat(gathered.chunk(group_size), gather_dim)
    return original(gathered, group_size, gather_dim)


def _apply_nn_function(apply: Callable[..., Any], name: str, written_index: int | None, *args: Any) -> Any:
    if not torch.jit.is_tracing():
        return apply(*args)
    written = [] if written_index is None else list(tensors_in(args[written_index]))
    # Split sizes computed from shapes are tensors while tracing.
    plain = [
        tree_map_only(Tensor, int, arg)
        if name == "nn.all_to_all_single" and isinstance(arg, list | tuple)
        else arg
        for arg in args
    ]
    return _trace(name, plain, written, lambda: apply(*plain))


def _patch_nn_functions(module: Any) -> None:
    """Left alone, these Functions become Python nodes, which cannot be saved."""
    for name, (class_name, written_index) in NN_FUNCTIONS.items():
        function = getattr(module, class_name)
        apply = functools.partial(_apply_nn_function, function.apply, name, written_index)
        Patch(function, "apply", staticmethod(apply)).apply()


def register() -> list[Library]:
    libraries = {
        namespace: Library(namespace, "IMPL") for namespace in {op.namespace for op in FUNCTIONAL_OPS}
    }
    for op in FUNCTIONAL_OPS:
        libraries[op.namespace].impl(op, functools.partial(_trace_functional, op), "Tracer")
    libraries[functional.NAMESPACE].impl("wait_tensor", _trace_wait, "Tracer")
    # The kernel may come before the op is defined.
    libraries[functional.NAMESPACE].impl(functional.WRAP_TENSOR, _trace_wrap, "Tracer")
    # It binds the default group as it is imported, so it must not be imported on the user's behalf.
    when_imported(NN_FUNCTIONAL, _patch_nn_functions)
    when_imported(
        functional.MODULE, lambda module: Patch.wrapping(module, "_maybe_view_chunk_cat", _chunk_cat).apply()
    )
    return list(libraries.values())
