"""Where a training step is: in which module, in which part of backward, and on behalf of which wrapper."""

from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"

make_tensors_on_cpu_first = torch._C._set_only_lift_cpu_tensors  # Or else torch.tensor would reach a GPU.
torch_functions_off = torch._C.DisableTorchFunction
backward_pass = torch._C._current_graph_task_id  # -1 outside any.
running_node = torch._C._current_autograd_node
next_node_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]


def node_number(node: Any) -> int:
    return node._sequence_nr()


def accumulated_leaf(node: Any) -> Tensor | None:
    """The tensor whose gradient this node stores, if it is such a node."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def fsdp_module(stack: Iterable[FrameType]) -> nn.Module | None:
    """The module whose weights or gradients FSDP2 is moving. It may not be the running one."""
    for frame in stack:
        if frame.f_code.co_name in ("unshard", "post_backward") and frame.f_globals.get("__name__") == _FSDP:
            return frame.f_locals["self"].modules[0]
    return None


def is_pipelining(stack: Iterable[FrameType]) -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining") for frame in stack
    )
