"""Where a training step is: in which module, in which part of backward, and on behalf of which wrapper."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_ext._graphs.calls.callers import frames

_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"

backward_pass = torch._C._current_graph_task_id  # -1 outside any.
running_node = torch._C._current_autograd_node
next_node_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]


def accumulated_leaf(node: Any) -> Tensor | None:
    """The tensor whose gradient this node stores, if it is such a node."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def fsdp_module() -> nn.Module | None:
    """The module whose weights or gradients FSDP2 is moving. It may not be the running one."""
    for frame in frames():
        if frame.f_code.co_name in ("unshard", "post_backward") and frame.f_globals.get("__name__") == _FSDP:
            return frame.f_locals["self"].modules[0]
    return None


def is_pipelining() -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining") for frame in frames()
    )
