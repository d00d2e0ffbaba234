"""Traces through autograd.Functions, which the tracer otherwise records as opaque calls into Python."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx, _SingleLevelFunction

from torch_ext._compat import temporary
from torch_ext._compat.dispatch import tracer_paused
from torch_ext._compat.patch import Patch
from torch_ext._compat.tensors import is_dtensor
from torch_ext._graphs.jit import graph
from torch_ext._graphs.jit.callers import is_counting

_inlining = ContextVar("inlining", default=False)


def _inline(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    inputs = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
    context: Any = FunctionCtx()
    context.needs_input_grad = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    takes_context = function.setup_context is _SingleLevelFunction.setup_context
    with torch.no_grad():
        result = function.forward(*([context] if takes_context else []), *args, **kwargs)
    outputs = result if isinstance(result, tuple) else [result]
    if any(is_dtensor(value) for value in (*inputs, *outputs) if isinstance(value, Tensor)):
        raise TypeError(
            "myext: the tracer cannot see the shards of a DTensor, so this model cannot be inlined. "
            "torch_ext.analyze can count it"
        )
    if is_counting():
        return result

    def guarded(output: Any) -> Any:
        if not isinstance(output, Tensor) or not (output.is_floating_point() or output.is_complex()):
            return output
        value = graph.record("forward_only", output, graph.tensor_list(inputs), function.__name__)
        with tracer_paused():
            output = output.detach()
        graph.bind(output, value)
        return output

    return tuple(map(guarded, result)) if isinstance(result, tuple) else guarded(result)


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    if _inlining.get() and torch.jit.is_tracing():
        return _inline(function, args, kwargs)
    if _patch.owner is Function:
        return _patch.original.__get__(None, function)(*args, **kwargs)
    return super(_SingleLevelFunction, function).apply(*args, **kwargs)  # type: ignore[misc]


# Up to torch 2.13 Function.apply is Python and ends in super().apply. Patching the base class there also
# reaches the aliases made earlier, as in `gather = Gather.apply`.
_patch = Patch(
    _SingleLevelFunction if inspect.ismethod(Function.apply) else Function, "apply", classmethod(_apply)
)


@contextmanager
def inlining_functions() -> Iterator[None]:
    with temporary.variable(_inlining, True), _patch:
        yield
