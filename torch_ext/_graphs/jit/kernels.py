"""Tracer kernels for the c10d ops. The dispatcher reaches them only inside a trace."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import Value
from torch.library import Library

from torch_ext._backend.inspection import marking_calls_as_traced
from torch_ext._compat.dispatch import OpOverload, tracer_paused
from torch_ext._compat.patch import Patch
from torch_ext._graphs.calls import groups
from torch_ext._graphs.calls.call import op_result, read_call, work_in
from torch_ext._graphs.calls.callers import refuse_object_collective
from torch_ext._graphs.calls.forms import FORM_OF_OP
from torch_ext._graphs.calls.local import answering_locally, is_answering_locally
from torch_ext._graphs.calls.work import finished_work
from torch_ext._graphs.jit import graph
from torch_ext._graphs.jit.callers import is_counting, must_not_communicate
from torch_ext._graphs.jit.work import TracedWork
from torch_ext._graphs.jit.writes import hide_writes, record_writes


def run_untraced(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The one place where a trace issues a collective: for real, unless a counter is tracing."""
    with tracer_paused(), answering_locally() if must_not_communicate() else marking_calls_as_traced():
        return collective(*args, **kwargs)


def record_group(group: dist.ProcessGroup) -> Value:
    return graph.record("group", *groups.describe(group))


class _Batches(threading.local):
    """The handles of the collectives recorded since each group began to coalesce."""

    def __init__(self) -> None:
        self.handles: dict[str, list[Value]] = {}


_batches = _Batches()


def _trace_collective(op: OpOverload, *args: Any) -> Any:
    with tracer_paused():
        call = read_call(op, args)
    handles = []
    if function := graph.open_function():
        # The Function's forward runs again on replay, and issues the collective itself.
        hide_writes(function, call.outputs)
    elif is_counting():
        graph.keep_alive(call.inputs)
    else:
        refuse_object_collective()
        group = record_group(call.group)
        is_read = bool(call.outputs and call.inputs) and call.outputs[0] is call.inputs[0]
        record_writes(call.outputs, overwritten=not is_read)
        tensors = graph.tensor_list(call.outputs), graph.tensor_list(call.inputs)
        fields = [getattr(call, field) for field in call.form.fields]
        handles.append(graph.record(call.form.name, *tensors, group, *fields))
        _batches.handles.get(call.group.group_name, []).extend(handles)
    with torch.no_grad():
        result = run_untraced(op, *args)
    # A send need not be waited for, and a batch's calls begin only when it ends.
    waits_early = bool(call.outputs) and call.group.group_name not in _batches.handles
    return op_result(op, args, TracedWork(work_in(result), call.outputs, handles, waits_early=waits_early))


def is_recorded() -> bool:
    return graph.current() is not None and not graph.open_function() and not is_counting()


def _is_local() -> bool:
    return is_answering_locally() or (graph.current() is not None and must_not_communicate())


def _start_coalescing(
    start: Callable[..., None], group: dist.ProcessGroup, device_type: torch.device
) -> None:
    if is_recorded():
        graph.record("start_coalescing", record_group(group), torch.device(device_type).type)
        _batches.handles[group.group_name] = []
    if not _is_local():
        start(group, device_type)


def _end_coalescing(
    end: Callable[..., dist.Work], group: dist.ProcessGroup, device_type: torch.device
) -> dist.Work:
    if _is_local():
        work = finished_work([])
    else:
        work = end(group, device_type) if graph.current() is None else run_untraced(end, group, device_type)
    if not is_recorded():
        return work
    batch = graph.record("end_coalescing", record_group(group), torch.device(device_type).type)
    return TracedWork(work, [], [batch, *_batches.handles.pop(group.group_name, [])], waits_early=True)


# Coalescing bypasses the dispatcher, yet batch_isend_irecv waits only for the Work that ends it.
COALESCING_PATCHES = (
    Patch.wrapping(dist.ProcessGroup, "_start_coalescing", _start_coalescing),
    Patch.wrapping(dist.ProcessGroup, "_end_coalescing", _end_coalescing),
)


def register() -> Library:
    library = Library("c10d", "IMPL")
    for op in FORM_OF_OP:
        library.impl(op, functools.partial(_trace_collective, op), "Tracer")
    return library
