"""How the `myext::` ops of a trace replay. `library` has their schemas."""

import importlib
import json
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ext._compat import functional
from torch_ext._compat.dispatch import lookup_op, schema_of
from torch_ext._compat.groups import group_named
from torch_ext._graphs.calls import groups
from torch_ext._graphs.calls.batches import end_batch, start_batch
from torch_ext._graphs.calls.call import Call, make_reduce_op
from torch_ext._graphs.calls.forms import Form
from torch_ext._graphs.calls.local import answering_locally
from torch_ext._graphs.calls.work import finished_work
from torch_ext._graphs.jit.callers import must_not_communicate
from torch_ext._graphs.jit.nn_functional import NN_FUNCTIONAL, NN_FUNCTIONS

start_coalescing = start_batch


def _replay_scope() -> Any:
    # A counter may be running a model that calls a traced function.
    return answering_locally() if must_not_communicate() else nullcontext()


def group(ranks: list[int], index: int, rank: int, world_size: int) -> str:
    return groups.find(ranks, index, rank, world_size).group_name


def collective(form: Form, outputs: list[Tensor], inputs: list[Tensor], group: str, *values: Any) -> Any:
    fields = dict(zip(form.fields, values, strict=True))
    with torch.no_grad(), _replay_scope():
        work = Call(form, group_named(group), outputs, inputs, **fields).issue()
    return (work or finished_work(outputs)).boxed()


def wait(work: Any, timeout_ms: int) -> None:
    dist.Work.unbox(work).wait(timedelta(milliseconds=timeout_ms))


def end_coalescing(group: str, device_type: str) -> Any:
    return (end_batch(group, device_type) or finished_work([])).boxed()


def differentiable(name: str, tensors: list[Tensor], group: str, arguments: str) -> list[Tensor]:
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
            importlib.import_module(functional.MODULE)  # It registers the gradients.
            op = lookup_op(name)
            keywords = [argument.name for argument in schema_of(op).arguments]
            result = op(**dict(zip(keywords, args, strict=True)))
    return [result] if isinstance(result, Tensor) else list(result)


def wait_tensor(tensor: Tensor) -> Tensor:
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


def forward_only(output: Tensor, inputs: list[Tensor], function: str) -> Tensor:
    return _ForwardOnly.apply(function, output, *inputs)


def written_(tensor: Tensor) -> Tensor:
    """Alias analysis does not look inside a list, so what a collective writes passes through this."""
    return tensor
