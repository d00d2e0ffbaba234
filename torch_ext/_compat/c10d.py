"""The c10d ops, and the options, reduce ops and works that go with them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as bindings
from torch._ops import OpOverload

BINDINGS_MODULE = bindings.__name__
premul_sum = bindings._make_nccl_premul_sum
work_from_future: Callable[[torch.futures.Future], dist.Work] = bindings._create_work_from_future  # type: ignore[attr-defined]

# The op and the group's method that gather into one tensor, and those that scatter from one.
ALL_GATHER_BASE_OP, ALL_GATHER_BASE = "_allgather_base_", dist.ProcessGroup._allgather_base.__name__
REDUCE_SCATTER_BASE_OP = "_reduce_scatter_base_"
REDUCE_SCATTER_BASE = dist.ProcessGroup._reduce_scatter_base.__name__
START_COALESCING = dist.ProcessGroup._start_coalescing.__name__
END_COALESCING = dist.ProcessGroup._end_coalescing.__name__
coalescing_manager = dist.distributed_c10d._coalescing_manager
PICKLER = dist.distributed_c10d._object_to_tensor.__name__
# The functions that dist.recv passes the sender's rank to, after the group.
READERS_OF_SOURCE_RANK = ("get_global_rank", dist.distributed_c10d._check_not_self_rank.__name__)


def find_op(name: str) -> OpOverload | None:
    """None for an op that is newer than this torch, as gather_into_tensor_ is before 2.14."""
    return getattr(torch.ops.c10d, name).default if hasattr(torch.ops.c10d, name) else None


def new_options(collective: str) -> Any:
    """`collective` is as in "Allreduce". torch.distributed exports only some of these classes."""
    return getattr(bindings, f"{collective}Options")()


def source_rank(work: dist.Work) -> int:
    return work._source_rank()


class WorkWithSource(dist.Work):
    """A base for Python works, whose `source_rank` also answers dist.recv."""

    def _source_rank(self) -> int:
        return self.source_rank()
