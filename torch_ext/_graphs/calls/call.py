"""`Call`: one c10d collective as a plain value, read from the dispatcher and issued again on replay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as bindings

from torch_ext._compat.dispatch import OpOverload, schema_of, tree_leaves
from torch_ext._graphs.calls.callers import premul_factor
from torch_ext._graphs.calls.forms import FORM_OF_OP, Form


@dataclass
class Call:
    """An in-place collective has its tensors in both lists. `root` and `peer` are ranks within the group."""

    form: Form
    group: dist.ProcessGroup
    outputs: list[Tensor]
    inputs: list[Tensor]
    reduce_op: str = "SUM"
    factor: Tensor | None = None
    root: int = 0
    peer: int = -1
    tag: int = 0
    output_splits: Sequence[int] = ()
    input_splits: Sequence[int] = ()
    device_ids: Sequence[int] = ()
    wait_all_ranks: bool = False
    async_op: bool = True
    timeout_ms: int = -1

    def issue(self) -> dist.Work | None:
        return _ISSUERS[self.form.name](self)


def make_reduce_op(name: str, factor: Tensor | None) -> dist.ReduceOp:
    if factor is None:
        return dist.ReduceOp(dist.ReduceOp.RedOpType.__members__[name])
    return bindings._make_nccl_premul_sum(plain_factor(factor))


def plain_factor(factor: Tensor) -> float | Tensor:
    """Undoes `factor_as_tensor`."""
    is_number = factor.dim() == 0 and factor.dtype == torch.float64 and factor.is_cpu
    return factor.item() if is_number else factor


def factor_as_tensor(factor: float | Tensor) -> Tensor:
    return factor if isinstance(factor, Tensor) else torch.tensor(factor, dtype=torch.float64, device="cpu")


def _method(name: str, options_name: str, tensors: Callable[[Call], tuple]) -> Callable[[Call], dist.Work]:
    def issue(call: Call) -> dist.Work:
        options = getattr(bindings, f"{options_name}Options")()
        options.asyncOp = call.async_op
        options.timeout = timedelta(milliseconds=call.timeout_ms)
        if "reduce_op" in call.form.fields:
            options.reduceOp = make_reduce_op(call.reduce_op, call.factor)
        if "root" in call.form.fields:
            options.rootRank = call.root
        return getattr(call.group, name)(*tensors(call), options)

    return issue


def _in_place(call: Call) -> tuple:
    return (call.outputs,)


def _single(call: Call) -> tuple:
    return call.outputs[0], call.inputs[0]


def _with_splits(call: Call) -> tuple:
    return *_single(call), call.output_splits, call.input_splits


def _lists(call: Call) -> tuple:
    return call.outputs, call.inputs


def _outputs_by_rank(call: Call) -> tuple:
    return [call.outputs] if call.outputs else [], call.inputs


def _inputs_by_rank(call: Call) -> tuple:
    return call.outputs, [call.inputs] if call.inputs else []


def _output_lists_by_rank(call: Call) -> tuple:
    count = len(call.inputs)
    return [call.outputs[start : start + count] for start in range(0, len(call.outputs), count)], call.inputs


def _barrier(call: Call) -> dist.Work | None:
    # dist.barrier picks this process's device, which may not be the tracing one's.
    timeout = {"timeout": timedelta(milliseconds=call.timeout_ms)} if call.timeout_ms >= 0 else {}
    return dist.barrier(call.group, call.async_op, list(call.device_ids) or None, **timeout)


def _monitored_barrier(call: Call) -> None:
    timeout = timedelta(milliseconds=call.timeout_ms)
    call.group.monitored_barrier(timeout, call.wait_all_ranks)  # type: ignore[attr-defined]


_ISSUERS: dict[str, Callable[[Call], dist.Work | None]] = {
    "all_reduce": _method("allreduce", "Allreduce", _in_place),
    "all_reduce_coalesced": _method("allreduce_coalesced", "AllreduceCoalesced", _in_place),
    "reduce": _method("reduce", "Reduce", _in_place),
    "broadcast": _method("broadcast", "Broadcast", _in_place),
    "all_gather": _method("allgather", "Allgather", _outputs_by_rank),
    "all_gather_coalesced": _method("allgather_coalesced", "Allgather", _output_lists_by_rank),
    "all_gather_single": _method("_allgather_base", "Allgather", _single),
    "all_gather_single_coalesced": _method("allgather_into_tensor_coalesced", "Allgather", _lists),
    "gather": _method("gather", "Gather", _outputs_by_rank),
    "gather_single": _method("gather_single", "Gather", _single),
    "scatter": _method("scatter", "Scatter", _inputs_by_rank),
    "reduce_scatter": _method("reduce_scatter", "ReduceScatter", _inputs_by_rank),
    "reduce_scatter_single": _method("_reduce_scatter_base", "ReduceScatter", _single),
    "reduce_scatter_single_coalesced": _method("reduce_scatter_tensor_coalesced", "ReduceScatter", _lists),
    "all_to_all": _method("alltoall", "AllToAll", _lists),
    "all_to_all_single": _method("alltoall_base", "AllToAll", _with_splits),
    "send": lambda call: call.group.send(call.inputs, call.peer, call.tag),
    "recv": lambda call: call.group.recv(call.outputs, call.peer, call.tag),
    "recv_any_source": lambda call: call.group.recv_anysource(call.outputs, call.tag),
    "barrier": _barrier,
    "monitored_barrier": _monitored_barrier,
}
_FIELD_OF_ARGUMENT = {
    "async_op": "async_op",
    "device_ids": "device_ids",
    "dst": "peer",
    "input_split_sizes": "input_splits",
    "output_split_sizes": "output_splits",
    "root_rank": "root",
    "src": "peer",
    "tag": "tag",
    "timeout": "timeout_ms",
    "wait_all_ranks": "wait_all_ranks",
}
_TAKE_ONE_TENSOR = {"all_reduce", "reduce", "broadcast", "send", "recv", "recv_any_source"}


def read_call(op: OpOverload, args: Sequence[Any]) -> Call:
    """The dispatcher's arguments as a Call. Tracing must be paused, or reading the ReduceOp is recorded."""
    form = FORM_OF_OP[op]
    # The dispatcher leaves out trailing arguments that have their default value, which is Call's as well.
    named = {argument.name: value for argument, value in zip(schema_of(op).arguments, args, strict=False)}
    if form.kind == "barrier":
        outputs, inputs = [], []
    elif "tensors" in named:
        outputs = [] if form.kind == "send" else list(args[0])
        inputs = [] if form.kind == "recv" else list(args[0])
    else:
        outputs, inputs = tree_leaves(args[0]), tree_leaves(args[1])
    if form.name in _TAKE_ONE_TENSOR and len(args[0]) != 1:
        raise ValueError(f"myext: {form.name} takes one tensor per rank, but got {len(args[0])}")

    fields = {field: named[name] for name, field in _FIELD_OF_ARGUMENT.items() if name in named}
    call = Call(form, dist.ProcessGroup.unbox(named["process_group"]), outputs, inputs, **fields)
    if "reduce_op" in named:
        call.reduce_op = dist.ReduceOp.RedOpType(named["reduce_op"].op()).name
        if call.reduce_op == "PREMUL_SUM":
            call.factor = factor_as_tensor(premul_factor())
    return call


def op_result(op: OpOverload, args: Sequence[Any], work: dist.Work) -> Any:
    """What `op` returns to the dispatcher: nothing, the work, or its first argument and the work."""
    return (None, work.boxed(), (args[0], work.boxed()))[len(schema_of(op).returns)]


def work_in(result: Any) -> dist.Work | None:
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else dist.Work.unbox(boxed)
