"""Captures under make_fx, which torch.export and the later stages of torch.compile are built on."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from torch.fx import GraphModule

from torch_ext._compat import dispatch, proxies
from torch_ext._compat.compilers import is_inside_compile
from torch_ext._compat.functional import FUNCTIONAL_OPS
from torch_ext._compat.modes import is_faking, modes_lifted, modes_replaced
from torch_ext._graphs.calls.call import FORM_OF_OP, Call
from torch_ext._graphs.calls.callers import refuse_object_collective
from torch_ext._graphs.fx import reader
from torch_ext._graphs.fx.group_names import make_portable
from torch_ext._graphs.fx.ops import OPS
from torch_ext._graphs.fx.recorder import Recorder

_DEPEND_ON_PEERS = FUNCTIONAL_OPS | {OPS.start.default, OPS.write_.default}


class _ProxyRecorder(Recorder):
    def record(self, call: Call) -> Any:
        refuse_object_collective()
        proxies.forget_constants(proxies.current_tracer(), call.outputs)
        return super().record(call)


# By tracer, since autograd's threads inherit the tracer and nothing else.
_recorders: WeakKeyDictionary[Any, Recorder] = WeakKeyDictionary()
# The modes of the dry runs around the trace, or None outside a trace.
_dry_runs: ContextVar[list[Any] | None] = ContextVar("dry_runs", default=None)


def _current_recorder() -> Recorder | None:
    tracer = proxies.current_tracer()
    return None if tracer is None else _recorders.get(tracer)


def _trace(
    dry_run_mode: type, trace: Callable[..., GraphModule], root: Any, tracer: Any, *rest: Any, **named: Any
) -> GraphModule:
    recorder = _recorders[tracer] = _ProxyRecorder()
    outer = _dry_runs.get()
    # A mode comes before the tracer, which would then record a dry run's answers in place of the calls.
    with modes_lifted(dry_run_mode) as dry_runs, reader.intercepting():
        token = _dry_runs.set([*(outer or []), *dry_runs])
        try:
            module = trace(root, tracer, *rest, **named)
        finally:
            _dry_runs.reset(token)
            del _recorders[tracer]
    _require_completeness(module, recorder)
    if outer is None and not is_inside_compile():
        make_portable(module)
    return module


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


def _record_op(record: Callable[..., Any], mode: Any, op: Any, *rest: Any, **named: Any) -> Any:
    if op in _DEPEND_ON_PEERS:
        proxies.forget_constants(mode.tracer, rest)
    # On real tensors the op also runs, and then the dry runs must answer it.
    dry_runs = _dry_runs.get()
    if not dry_runs or op.namespace in ("aten", "prim", "prims") or is_faking():
        return record(mode, op, *rest, **named)
    with modes_replaced([*dispatch.mode_stack(), *dry_runs]):
        return record(mode, op, *rest, **named)


def install(dry_run_mode: type) -> None:
    reader.recorder_finders.append(_current_recorder)
    proxies.wrap_trace(functools.partial(_trace, dry_run_mode))
    proxies.never_run_on_constants(_DEPEND_ON_PEERS)
    proxies.wrap_recording(_record_op)
