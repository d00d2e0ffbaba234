"""The `myext_fx::` ops that captured graphs contain, and how each runs.

Exported files name these schemas, so a schema is never changed or removed: add a new op instead.

The compilers take an op with a side effect only if it writes to no argument, and they reuse a tensor's memory
after its last reader. So a call in flight works on buffers of its own, which the wait returns.

An empty list is passed as None, since torch.export.save warns about each one.
"""

import functools
import itertools
import json
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.library import Library

from torch_ext._compat.compilers import keep_in_order
from torch_ext._compat.groups import add_name, group_named
from torch_ext._graphs.calls import batches, groups
from torch_ext._graphs.calls.call import FORM_NAMED, Call

NAMESPACE = "myext_fx"
OPS: Any = getattr(torch.ops, NAMESPACE)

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


def _fake_handle(*arguments: object) -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


def _copies(tensors: Sequence[Tensor] | None) -> list[Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors or ()]


def _blanks(tensors: Sequence[Tensor] | None) -> list[Tensor]:
    return [torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in tensors or ()]


def _start(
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
        work = form.issue(call)
    if work is not None and not call.async_op:
        work.wait()
        work = None
    return _new_handle(work, call.outputs)


def _wait(handle: Tensor, outputs: object, timeout_ms: int, after: object) -> list[Tensor]:
    work, results = _in_flight.pop(int(handle))
    if work is not None:
        work.wait(timedelta(milliseconds=timeout_ms))
    return results


def _wait_only(handle: Tensor, timeout_ms: int, after: object) -> None:
    _wait(handle, None, timeout_ms, after)


def _nothing(*arguments: object) -> None:
    return None


def _write(target: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        target.data.copy_(value)  # Like an eager collective, it leaves the version counter alone.


def _bind_group(group_name: str, ranks: list[int] | None, index: int, rank: int, world_size: int) -> None:
    add_name(groups.find(ranks or [], index, rank, world_size), group_name)


def define() -> Library:
    library = Library(NAMESPACE, "DEF")

    def add(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
        name = library.define(schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe])
        library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=library)
        keep_in_order(library, f"{NAMESPACE}::{name}")
        torch.fx.has_side_effect(getattr(OPS, name).default)

    add(
        "start(str form, Tensor[]? outputs, Tensor[]? inputs, str group_name, Tensor? factor, "
        "SymInt[]? output_splits, SymInt[]? input_splits, str options) -> Tensor",
        _start,
        _fake_handle,
    )
    add(
        "wait(Tensor handle, Tensor[] outputs, int timeout_ms, Tensor[]? after) -> Tensor[]",
        _wait,
        lambda handle, outputs, *rest: _blanks(outputs),
    )
    # torch.export.load fails on an op that has returned an empty list.
    add("wait_only(Tensor handle, int timeout_ms, Tensor[]? after) -> ()", _wait_only, _nothing)
    add("start_batch(str group_name, str device_type) -> ()", batches.start_batch, _nothing)
    add(
        "end_batch(str group_name, str device_type) -> Tensor",
        lambda *arguments: _new_handle(batches.end_batch(*arguments), []),
        _fake_handle,
    )
    add(
        "bind_group(str group_name, int[]? ranks, int index, int rank, int world_size) -> ()",
        _bind_group,
        _nothing,
    )
    name = library.define("write_(Tensor(a!) target, Tensor value) -> ()", tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, _write, "CompositeImplicitAutograd")
    return library
