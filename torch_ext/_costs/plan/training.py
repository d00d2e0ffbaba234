"""Where a training step is: in which module, in which part of backward, and on behalf of which wrapper."""

from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, _random
from torch.utils import _python_dispatch

from torch_ext._costs.pretend.fakes import FakeTensor

# Each is an owner and a name, to patch.
MODULE_CALL = (nn.Module, "_call_impl")
SOURCE_RANK = (dist.Work, "_source_rank")
DDP_SHAPE_CHECK = (dist, "_verify_params_across_processes")
DDP_BUCKET_ORDER = (dist.Reducer, "_rebuild_buckets")
FAKE_CUDA_GUARD = (torch._C, "_ensureCUDADeviceGuardSet")
TRUNCATED_NORMAL = (nn.init, "_no_grad_trunc_normal_")

_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"

TENSOR_CLASSES = (FakeTensor, DTensor, AsyncCollectiveTensor)
# Variables of torch's modules that every real rank has for itself.
RANK_GLOBALS = (
    (_random, "_rng_tracker"),
    (torch.cpu, "_current_stream"),
    *((_python_dispatch, name) for name in vars(_python_dispatch) if name.startswith("_is_in_")),
)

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
