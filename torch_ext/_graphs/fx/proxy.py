"""Captures under make_fx, which torch.export and the later stages of torch.compile are built on."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental import proxy_tensor

from torch_ext._compat import temporary
from torch_ext._compat.dispatch import mode_stack, tree_leaves
from torch_ext._compat.functional import FUNCTIONAL_OPS
from torch_ext._compat.imports import when_imported
from torch_ext._compat.modes import PretendingMode, is_faking, modes_lifted, modes_replaced
from torch_ext._compat.tensors import tensors_in
from torch_ext._graphs import adapters
from torch_ext._graphs.calls.call import Call
from torch_ext._graphs.calls.callers import refuse_object_collective
from torch_ext._graphs.calls.forms import FORM_OF_OP
from torch_ext._graphs.fx import reader
from torch_ext._graphs.fx.group_names import make_portable
from torch_ext._graphs.fx.ops import OPS
from torch_ext._graphs.fx.recorder import Recorder

_DEPEND_ON_PEERS = FUNCTIONAL_OPS | {OPS.start.default, OPS.write_.default}


class _Traced(threading.local):
    calls = 0


traced = _Traced()


class _ProxyRecorder(Recorder):
    def record(self, call: Call) -> Any:
        refuse_object_collective()
        _forget_constants(proxy_tensor.get_proxy_mode(), call.outputs)
        return super().record(call)


# By tracer, since autograd's threads inherit the tracer and nothing else.
_recorders: WeakKeyDictionary[Any, Recorder] = WeakKeyDictionary()
# The modes of the dry runs around the trace, or None outside a trace.
_dry_runs: ContextVar[list[Any] | None] = ContextVar("dry_runs", default=None)


def _current_recorder() -> Recorder | None:
    mode = proxy_tensor.get_proxy_mode()
    return None if mode is None else _recorders.get(mode.tracer)


def _trace(
    trace: Callable[..., GraphModule], root: Any, tracer: Any, *rest: Any, **named: Any
) -> GraphModule:
    recorder = _recorders[tracer] = _ProxyRecorder()
    outer = _dry_runs.get()
    # A mode comes before the tracer, which would then record a dry run's answers in place of the calls.
    with modes_lifted(PretendingMode) as dry_runs, reader.intercepting(), _RECORDING:
        try:
            with temporary.variable(_dry_runs, [*(outer or []), *dry_runs]):
                module = trace(root, tracer, *rest, **named)
        finally:
            del _recorders[tracer]
    _require_completeness(module, recorder)
    if outer is None and not _is_inside_compile():
        make_portable(module)
    return module


def _is_inside_compile() -> bool:
    """Whether a trace is a stage of torch.compile, whose graphs never leave this job."""
    return TracingContext.try_get() is not None and not torch.compiler.is_exporting()


def _require_completeness(module: GraphModule, recorder: Recorder) -> None:
    if unfinished := recorder.unfinished():
        raise RuntimeError(
            f"myext: cannot capture an asynchronous {unfinished[0].kind} that the captured code does not "
            "wait for, since the graph would lack its result. Call wait() on its work"
        )
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in FORM_OF_OP:
            raise RuntimeError(
                f"myext: cannot capture {node.target}, which was called from C++, as an op, or through a "
                "method that was looked up before the capture began. Call the function in torch.distributed"
            )


def _forget_constants(proxy_mode: Any, arguments: Any) -> None:
    """The tracer knows the value of a one-element torch.tensor(...), and works out what follows from it."""
    tracker = proxy_mode.tracer.tensor_tracker
    slots = filter(None, map(tracker.get, tensors_in(arguments)))
    if known := {slot.constant.untyped_storage()._cdata for slot in slots if slot.constant is not None}:
        for slot in tracker.values():
            if slot.constant is not None and slot.constant.untyped_storage()._cdata in known:
                slot.constant = None


def _record_op(record: Callable[..., Any], proxy_mode: Any, func: Any, *rest: Any, **named: Any) -> Any:
    if func in _DEPEND_ON_PEERS:
        traced.calls += 1
        _forget_constants(proxy_mode, (rest, named))
    # On real tensors the op also runs, and then the dry runs must answer it.
    dry_runs = _dry_runs.get()
    if not dry_runs or func.namespace in ("aten", "prim", "prims") or is_faking():
        return record(proxy_mode, func, *rest, **named)
    with modes_replaced([*mode_stack(), *dry_runs]):
        return record(proxy_mode, func, *rest, **named)


def _run_fake(run: Callable[..., Any], self: Any, func: Any, *rest: Any, **named: Any) -> Any:
    """A fake tensor knows such a value too, and an op that gets only those would run for real."""
    if func in _DEPEND_ON_PEERS:
        for leaf in tree_leaves((rest, named)):
            if self.is_our_fake(leaf) and leaf.constant is not None:
                self.fake_tensor_converter.invalidate_constant_aliases(leaf.constant)
    return run(self, func, *rest, **named)


_RECORDING = adapters.hook(proxy_tensor, "proxy_call", _record_op)
PATCHES = (
    adapters.hook(proxy_tensor, "dispatch_trace", _trace),
    adapters.hook(FakeTensorMode, "_dispatch_impl", _run_fake),
)
reader.recorder_finders.append(_current_recorder)
when_imported("torch._export.non_strict_utils", lambda _: adapters.load("fx.export"))
