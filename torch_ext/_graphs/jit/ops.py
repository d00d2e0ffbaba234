"""The `myext::` ops that traces contain, and how each replays.

Saved files name these schemas, so a schema is never changed or removed: add a new op instead.
"""

import functools
import importlib
import json
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.library import Library

from torch_ext._compat import functional
from torch_ext._compat.dispatch import schema_of
from torch_ext._compat.groups import group_named
from torch_ext._compat.nn_functional import NN_FUNCTIONAL, NN_FUNCTIONS
from torch_ext._graphs.calls import groups
from torch_ext._graphs.calls.batches import end_batch, start_batch
from torch_ext._graphs.calls.call import FORMS, Call, Form, finished_work, make_reduce_op
from torch_ext._graphs.jit.local import answering_locally, must_not_communicate

_WORK = "__torch__.torch.classes.c10d.Work"
_TYPE_OF_FIELD = {
    "async_op": "bool",
    "device_ids": "int[]",
    "factor": "Tensor?",
    "input_splits": "int[]",
    "output_splits": "int[]",
    "peer": "int",
    "reduce_op": "str",
    "root": "int",
    "tag": "int",
    "timeout_ms": "int",
    "wait_all_ranks": "bool",
}


def _replay_scope() -> Any:
    # A counter may be running a model that calls a traced function.
    return answering_locally() if must_not_communicate() else nullcontext()


def _group(ranks: list[int], index: int, rank: int, world_size: int) -> str:
    return groups.find(ranks, index, rank, world_size).group_name


def _collective(form: Form, outputs: list[Tensor], inputs: list[Tensor], group: str, *values: Any) -> Any:
    fields = dict(zip(form.fields, values, strict=True))
    with torch.no_grad(), _replay_scope():
        work = form.issue(Call(form, group_named(group), outputs, inputs, **fields))
    return (work or finished_work(outputs)).boxed()


def _wait(work: Any, timeout_ms: int) -> None:
    dist.Work.unbox(work).wait(timedelta(milliseconds=timeout_ms))


def _end_coalescing(group: str, device_type: str) -> Any:
    return (end_batch(group, device_type) or finished_work([])).boxed()


def _differentiable(name: str, tensors: list[Tensor], group: str, arguments: str) -> list[Tensor]:
    def decode(marker: dict[str, Any]) -> Any:
        match marker:
            case {"tensor": index}:
                return tensors[index]
            case {"group": "name"}:
                return group
            case {"group": "object"}:
                return group_named(group)
            case {"reduce_op": reduce_op, "factor": factor}:
                return make_reduce_op(reduce_op, factor)
        raise ValueError(f"myext: unknown argument {marker} of {name}; the file needs a newer torch_ext")

    args = json.loads(arguments, object_hook=decode)
    with _replay_scope():
        if name in NN_FUNCTIONS:
            result = getattr(importlib.import_module(NN_FUNCTIONAL), NN_FUNCTIONS[name][0]).apply(*args)
        else:
            functional.register_gradients()
            namespace, op_name = name.split("::")
            op = getattr(getattr(torch.ops, namespace), op_name).default
            keywords = [argument.name for argument in schema_of(op).arguments]
            result = op(**dict(zip(keywords, args, strict=True)))
    return [result] if isinstance(result, Tensor) else list(result)


def _wait_tensor(tensor: Tensor) -> Tensor:
    return functional.WAIT_TENSOR(tensor)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: str, output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.function = function
        return output.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            f"myext: cannot backpropagate through {ctx.function}: "
            "it was traced with inline_functions=True, which keeps its forward only"
        )


def _forward_only(output: Tensor, inputs: list[Tensor], function: str) -> Tensor:
    return _ForwardOnly.apply(function, output, *inputs)


def define() -> Library:
    library = Library("myext", "FRAGMENT")

    def add(schema: str, replay: Callable[..., Any], alias_analysis: str = "CONSERVATIVE") -> None:
        # CONSERVATIVE marks a side effect: the optimiser never drops, merges or reorders the op.
        name = library.define(schema, alias_analysis=alias_analysis)
        library.impl(name, replay, "CompositeImplicitAutograd")

    add("group(int[] ranks, int index, int rank, int world_size) -> str", _group)
    for form in FORMS:
        fields = ", ".join(f"{_TYPE_OF_FIELD[field]} {field}" for field in form.fields)
        schema = f"{form.name}(Tensor[] outputs, Tensor[] inputs, str group, {fields}) -> {_WORK}"
        add(schema, functools.partial(_collective, form))
    add(f"wait({_WORK} work, int timeout_ms) -> ()", _wait)
    add("start_coalescing(str group, str device_type) -> ()", start_batch)
    add(f"end_coalescing(str group, str device_type) -> {_WORK}", _end_coalescing)
    add("differentiable(str name, Tensor[] tensors, str group, str arguments) -> Tensor[]", _differentiable)
    add("wait_tensor(Tensor tensor) -> Tensor", _wait_tensor)
    # Alias analysis does not look inside a list, so each tensor that a collective writes passes through this.
    add("written_(Tensor(a!) tensor) -> Tensor(a!)", lambda tensor: tensor, "FROM_SCHEMA")
    add(
        "forward_only(Tensor(a) output, Tensor[] inputs, str function) -> Tensor(a)",
        _forward_only,
        "FROM_SCHEMA",
    )
    return library
