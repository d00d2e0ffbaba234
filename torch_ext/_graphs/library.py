"""The ops that saved graphs contain. Files name these schemas, so they are never changed or removed.

Loading a file needs them before any tool of ours has run, so their code is imported on first use.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch.library import Library

from torch_ext._graphs.calls.forms import FORMS

FX = "myext_fx"
_WORK = "__torch__.torch.classes.c10d.Work"
_TYPE_OF_FIELD = {
    **dict.fromkeys(("async_op", "wait_all_ranks"), "bool"),
    **dict.fromkeys(("peer", "root", "tag", "timeout_ms"), "int"),
    **dict.fromkeys(("device_ids", "input_splits", "output_splits"), "int[]"),
    "factor": "Tensor?",
    "reduce_op": "str",
}
_JIT_SCHEMAS = (
    "group(int[] ranks, int index, int rank, int world_size) -> str",
    f"wait({_WORK} work, int timeout_ms) -> ()",
    "start_coalescing(str group, str device_type) -> ()",
    f"end_coalescing(str group, str device_type) -> {_WORK}",
    "differentiable(str name, Tensor[] tensors, str group, str arguments) -> Tensor[]",
    "wait_tensor(Tensor tensor) -> Tensor",
    "written_(Tensor(a!) tensor) -> Tensor(a!)",
    "forward_only(Tensor(a) output, Tensor[] inputs, str function) -> Tensor(a)",
)
_FX_SCHEMAS = (
    "start(str form, Tensor[]? outputs, Tensor[]? inputs, str group_name, Tensor? factor, "
    "SymInt[]? output_splits, SymInt[]? input_splits, str options) -> Tensor",
    "wait(Tensor handle, Tensor[] outputs, int timeout_ms, Tensor[]? after) -> Tensor[]",
    # torch.export.load fails on an op that has returned an empty list.
    "wait_only(Tensor handle, int timeout_ms, Tensor[]? after) -> ()",
    "start_batch(str group_name, str device_type) -> ()",
    "end_batch(str group_name, str device_type) -> Tensor",
    "bind_group(str group_name, int[]? ranks, int index, int rank, int world_size) -> ()",
)
_resolve = functools.cache(pkgutil.resolve_name)


def _imported_on_use(name: str, *first: Any) -> Callable[..., Any]:
    return lambda *arguments: _resolve(f"{__package__}.{name}")(*first, *arguments)


def define_jit_ops(library: Library) -> None:
    def add(schema: str, replay: Callable[..., Any]) -> None:
        # CONSERVATIVE marks a side effect: the optimiser never drops, merges or reorders the op.
        name = library.define(
            schema, alias_analysis="FROM_SCHEMA" if "Tensor(a" in schema else "CONSERVATIVE"
        )
        library.impl(name, replay, "CompositeImplicitAutograd")

    for form in FORMS:
        fields = ", ".join(f"{_TYPE_OF_FIELD[field]} {field}" for field in form.fields)
        schema = f"{form.name}(Tensor[] outputs, Tensor[] inputs, str group, {fields}) -> {_WORK}"
        add(schema, _imported_on_use("jit.ops:collective", form))
    for schema in _JIT_SCHEMAS:
        add(schema, _imported_on_use(f"jit.ops:{schema.partition('(')[0]}"))


def define_fx_ops(library: Library) -> None:
    for schema in _FX_SCHEMAS:
        name = library.define(schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe])
        library.impl(name, _imported_on_use(f"fx.ops:{name}"), "CompositeExplicitAutograd")
        torch.library.register_fake(f"{FX}::{name}", _imported_on_use("fx.ops:fake", name), lib=library)
        torch.fx.has_side_effect(getattr(torch.ops.myext_fx, name).default)
    name = library.define("write_(Tensor(a!) target, Tensor value) -> ()", tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, _imported_on_use("fx.ops:write_"), "CompositeImplicitAutograd")

    # Last, so that files still load if it is gone. The compilers never drop, merge or repeat ordered ops.
    from torch._library.effects import EffectType

    for schema in _FX_SCHEMAS:
        Library._register_effectful_op(library, f"{FX}::{schema.partition('(')[0]}", EffectType.ORDERED)
