"""The ways to call a collective. Saved files name them and their fields, so those never change."""

import re
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Form:
    name: str
    kind: str
    c10d_op: str
    fields: tuple[str, ...]

    @property
    def is_in_place(self) -> bool:
        return self.kind in ("all_reduce", "reduce", "broadcast")


_PLAIN = ("async_op", "timeout_ms")
_ROOTED = ("root", *_PLAIN)
_REDUCING = ("reduce_op", "factor", *_PLAIN)
FORMS = (
    Form("all_reduce", "all_reduce", "allreduce_", _REDUCING),
    Form("all_reduce_coalesced", "all_reduce", "allreduce_coalesced_", _REDUCING),
    Form("reduce", "reduce", "reduce_", ("root", *_REDUCING)),
    Form("broadcast", "broadcast", "broadcast_", _ROOTED),
    Form("all_gather", "all_gather", "allgather_", _PLAIN),
    Form("all_gather_coalesced", "all_gather", "allgather_coalesced_", _PLAIN),
    Form("all_gather_single", "all_gather", "_allgather_base_", _PLAIN),
    Form("all_gather_single_coalesced", "all_gather", "allgather_into_tensor_coalesced_", _PLAIN),
    Form("gather", "gather", "gather_", _ROOTED),
    Form("gather_single", "gather", "gather_into_tensor_", _ROOTED),
    Form("scatter", "scatter", "scatter_", _ROOTED),
    Form("reduce_scatter", "reduce_scatter", "reduce_scatter_", _REDUCING),
    Form("reduce_scatter_single", "reduce_scatter", "_reduce_scatter_base_", _REDUCING),
    Form("reduce_scatter_single_coalesced", "reduce_scatter", "reduce_scatter_tensor_coalesced_", _REDUCING),
    Form("all_to_all", "all_to_all", "alltoall_", _PLAIN),
    Form("all_to_all_single", "all_to_all", "alltoall_base_", ("output_splits", "input_splits", *_PLAIN)),
    Form("send", "send", "send", ("peer", "tag")),
    Form("recv", "recv", "recv_", ("peer", "tag")),
    Form("recv_any_source", "recv", "recv_any_source_", ("tag",)),
    Form("barrier", "barrier", "barrier", ("device_ids", *_PLAIN)),
    Form("monitored_barrier", "barrier", "monitored_barrier_", ("wait_all_ranks", "timeout_ms")),
)
# Of a function of torch.distributed, or a method of a group.
COLLECTIVE_NAME = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|(monitored_)?barrier|i?send|i?recv)"
    r"(?!.*object)(_\w+)?"
)
FORM_NAMED = {form.name: form for form in FORMS}
# gather_into_tensor_ is there from torch 2.14.
FORM_OF_OP: dict[Any, Form] = {
    getattr(torch.ops.c10d, form.c10d_op).default: form
    for form in FORMS
    if hasattr(torch.ops.c10d, form.c10d_op)
}
COLLECTIVE_FUNCTIONS = {
    value
    for name, value in vars(dist.distributed_c10d).items()
    if type(value) is FunctionType and COLLECTIVE_NAME.fullmatch(name)
}
