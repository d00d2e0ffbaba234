"""Counts one call of a model with fvcore, whatever its arguments, results and module names."""

import dataclasses
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..tracing import graph
from ..tracing.functions import inlining_functions
from .report import owners


def require_fvcore() -> Any:
    try:
        from fvcore.nn import FlopCountAnalysis
    except ImportError as error:
        raise ImportError(
            "myext: analyze counts FLOPs with fvcore. Install it: pip install fvcore"
        ) from error
    return FlopCountAnalysis


def tensors_in(value: Any, seen: set[int] | None = None) -> Iterator[Tensor]:
    """The tensors in nested containers, dataclasses and other plain objects."""
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, type | nn.Module) or inspect.ismodule(value):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
        return
    if isinstance(value, Mapping):
        children = list(value.values())
    elif isinstance(value, list | tuple | set):
        children = list(value)
    elif dataclasses.is_dataclass(value):
        children = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        children = list(getattr(value, "__dict__", {}).values())
    for child in children:
        yield from tensors_in(child, seen)


class _Subject(nn.Module):
    """What fvcore traces in place of the model.

    fvcore accepts only tensors in and out, splits module names at "/", and leaves its hooks behind after an
    error. So it gets an empty module per real one, named by number, and never sees the model.
    """

    def __init__(self, call: Callable[[], Any], module_count: int) -> None:
        super().__init__()
        self.call = call
        for index in range(module_count):
            self.add_module(str(index), nn.Module())

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = list(tensors_in(self.call()))
        traced = graph.current()
        # fvcore counts only what the result depends on. Where that cannot be followed, count all that ran.
        if not outputs or traced.findAllNodes("prim::PythonOp"):
            graph.keep_alive(list(_values_in(traced)))
        graph.keep_alive(outputs)
        return (torch.zeros(()),)


def _values_in(block: Any) -> Iterator[torch.Value]:
    for node in block.nodes():
        yield from node.outputs()
        for inner in node.blocks():
            yield from _values_in(inner)


def count_flops(
    model: nn.Module, call: Callable[[], Any], tensors: Sequence[Tensor], running: list[str]
) -> tuple[dict[str, int], dict[str, int]]:
    """Runs `call`, keeping the names of the running modules in `running`.

    `tensors` are those that exist before the call. Returns the FLOPs of each module with its submodules, and
    how often each op that fvcore has no formula for ran.
    """
    modules = list(model.named_modules())
    with ExitStack() as stack:
        for index, (name, module) in enumerate(modules):
            _track(module, name, str(index), running, stack)
        stack.enter_context(inlining_functions())
        analysis = require_fvcore()(_Subject(call, len(modules)), tuple(tensors))
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        counts = analysis.by_module()

    flops = dict.fromkeys((name for name, _ in modules), 0)
    for index, (name, _) in enumerate(modules):
        for owner in owners(name)[1:]:
            flops[owner] += round(counts[str(index)])
    flops[""] = round(counts[""])
    return flops, dict(sorted(analysis.unsupported_ops().items()))


def _track(module: nn.Module, name: str, scope: str, running: list[str], hooks: ExitStack) -> None:
    thread = threading.get_ident()

    def enter(*_: Any) -> None:
        if threading.get_ident() == thread:
            running.append(name)
            if state := torch._C._get_tracing_state():
                state.push_scope(scope)

    def leave(*_: Any) -> None:
        if threading.get_ident() == thread:
            running.pop()
            if state := torch._C._get_tracing_state():
                state.pop_scope()

    # Outermost, so that the collectives in a module's own hooks count as the module's.
    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
