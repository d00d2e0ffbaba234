"""`Call`: one c10d collective as a plain value, read from the dispatcher and issued again on replay."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as bindings

from torch_ext._compat.dispatch import OpOverload, arguments_by_name, schema_of, tree_leaves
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
        group, timeout = self.group, timedelta(milliseconds=self.timeout_ms)
        match self.form.name:
            case "send":
                return group.send(self.inputs, self.peer, self.tag)
            case "recv":
                return group.recv(self.outputs, self.peer, self.tag)
            case "recv_any_source":
                return group.recv_anysource(self.outputs, self.tag)
            case "monitored_barrier":
                return group.monitored_barrier(timeout, self.wait_all_ranks)  # type: ignore[attr-defined]
            case "barrier":  # dist.barrier picks this process's device, which may not be the tracing one's.
                limit = {"timeout": timeout} if self.timeout_ms >= 0 else {}
                return dist.barrier(group, self.async_op, list(self.device_ids) or None, **limit)
        method, options_name = _METHODS[self.form.name]
        options = getattr(bindings, f"{options_name}Options")()
        options.asyncOp, options.timeout = self.async_op, timeout
        if "reduce_op" in self.form.fields:
            options.reduceOp = make_reduce_op(self.reduce_op, self.factor)
        if "root" in self.form.fields:
            options.rootRank = self.root
        return getattr(group, method)(*self._operands(), options)

    def _operands(self) -> tuple:
        """The tensors, nested as the group's method takes them."""
        outputs, inputs = self.outputs, self.inputs
        match self.form.name:
            case "all_gather" | "gather":
                return [outputs] if outputs else [], inputs
            case "scatter" | "reduce_scatter":
                return outputs, [inputs] if inputs else []
            case "all_gather_coalesced":
                return [outputs[at : at + len(inputs)] for at in range(0, len(outputs), len(inputs))], inputs
            case "all_gather_single" | "gather_single" | "reduce_scatter_single":
                return outputs[0], inputs[0]
            case "all_to_all_single":
                return outputs[0], inputs[0], self.output_splits, self.input_splits
        return (outputs,) if self.form.is_in_place else (outputs, inputs)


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


# By form: the group's method, and the class of its options.
_METHODS = {
    "all_reduce": ("allreduce", "Allreduce"),
    "all_reduce_coalesced": ("allreduce_coalesced", "AllreduceCoalesced"),
    "reduce": ("reduce", "Reduce"),
    "broadcast": ("broadcast", "Broadcast"),
    "all_gather": ("allgather", "Allgather"),
    "all_gather_coalesced": ("allgather_coalesced", "Allgather"),
    "all_gather_single": ("_allgather_base", "Allgather"),
    "all_gather_single_coalesced": ("allgather_into_tensor_coalesced", "Allgather"),
    "gather": ("gather", "Gather"),
    "gather_single": ("gather_single", "Gather"),
    "scatter": ("scatter", "Scatter"),
    "reduce_scatter": ("reduce_scatter", "ReduceScatter"),
    "reduce_scatter_single": ("_reduce_scatter_base", "ReduceScatter"),
    "reduce_scatter_single_coalesced": ("reduce_scatter_tensor_coalesced", "ReduceScatter"),
    "all_to_all": ("alltoall", "AllToAll"),
    "all_to_all_single": ("alltoall_base", "AllToAll"),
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
    named = arguments_by_name(op, args, {})  # What is left out has Call's default too.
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
