"""How the `myext_fx::` ops of a captured graph run. `library` has their schemas.

The compilers take an op with a side effect only if it writes to no argument, and they reuse a tensor's memory
after its last reader. So a call in flight works on buffers of its own, which the wait returns.

An empty list is passed as None, since torch.export.save warns about each one.
"""

import functools
import itertools
import json
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ext._compat.groups import add_name, group_named
from torch_ext._graphs import adapters
from torch_ext._graphs.calls import batches, groups
from torch_ext._graphs.calls.call import Call
from torch_ext._graphs.calls.forms import FORM_NAMED

OPS: Any = torch.ops.myext_fx
start_batch = batches.start_batch

_numbers = itertools.count()
_in_flight: dict[int, tuple[dist.Work | None, list[Tensor]]] = {}
_parsed = functools.lru_cache(1024)(json.loads)


def _new_handle(work: dist.Work | None, results: list[Tensor]) -> Tensor:
    number = next(_numbers)
    _in_flight[number] = work, results
    handle = torch.full((), number, dtype=torch.int64, device="cpu")
    # A send need not be waited for, and an error may come before any wait.
    weakref.finalize(handle.untyped_storage(), _in_flight.pop, number, None).atexit = False
    return handle


def _copies(tensors: Sequence[Tensor] | None) -> list[Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors or ()]


def _blanks(tensors: Sequence[Tensor] | None) -> list[Tensor]:
    return [torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in tensors or ()]


def start(
    form_name: str,
    outputs: list[Tensor] | None,
    inputs: list[Tensor] | None,
    group_name: str,
    factor: Tensor | None,
    output_splits: list[int] | None,
    input_splits: list[int] | None,
    options: str,
) -> Tensor:
    form = FORM_NAMED[form_name]
    call = Call(form, group_named(group_name), [], [], **_parsed(options))
    call.output_splits, call.input_splits = output_splits or (), input_splits or ()
    with torch.no_grad():
        call.factor = None if factor is None else factor.clone()
        may_keep_contents = form.is_in_place or form.kind in ("recv", "gather")
        call.outputs = _copies(outputs) if may_keep_contents else _blanks(outputs)
        if form.is_in_place:
            call.inputs = call.outputs
        else:
            call.inputs = (
                _copies(inputs) if call.async_op else [tensor.contiguous() for tensor in inputs or ()]
            )
        work = call.issue()
    if work is not None and not call.async_op:
        work.wait()
        work = None
    return _new_handle(work, call.outputs)


def wait(handle: Tensor, outputs: object, timeout_ms: int, after: object) -> list[Tensor]:
    work, results = _in_flight.pop(int(handle))
    if work is not None:
        work.wait(timedelta(milliseconds=timeout_ms))
    return results


def wait_only(handle: Tensor, timeout_ms: int, after: object) -> None:
    wait(handle, None, timeout_ms, after)


def end_batch(group_name: str, device_type: str) -> Tensor:
    return _new_handle(batches.end_batch(group_name, device_type), [])


def write_(target: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        target.data.copy_(value)  # Like an eager collective, it leaves the version counter alone.


def bind_group(group_name: str, ranks: list[int] | None, index: int, rank: int, world_size: int) -> None:
    add_name(groups.find(ranks or [], index, rank, world_size), group_name)


def fake(name: str, *arguments: Any) -> Any:
    """The result of the op of this name on fake tensors, as when a loaded program is compiled."""
    adapters.prepare_compilers()
    if name in ("start", "end_batch"):
        return torch.empty((), dtype=torch.int64, device="cpu")
    return _blanks(arguments[1]) if name == "wait" else None


def ordered_op_in(node: torch.fx.Node) -> Any:
    """Our op, if `node` calls one in a functional graph. Its arguments follow a token and the op."""
    op = node.args[1] if getattr(node.target, "__name__", None) == "with_effects" else None
    return op if getattr(op, "namespace", None) == OPS.name else None
