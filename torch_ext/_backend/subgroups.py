"""torch's subgroup helpers, for group sizes that do not divide the world."""

import operator
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging import hierarchical_model_averager


def new_subgroups(
    group_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
) -> tuple[dist.ProcessGroup, list[dist.ProcessGroup]]:
    """Splits `group` into runs of `group_size` ranks, and returns this rank's subgroup and all of them.

    It is `torch.distributed.new_subgroups`, with the same arguments and for any backend, except that the last
    subgroup may be smaller. As there, every rank must call it, and the list holds
    `GroupMember.NON_GROUP_MEMBER` for each subgroup that this rank is not in.

    >>> import torch.distributed as dist, torch_ext
    >>> with torch_ext.dry_run(world_size=5, rank=4):  # Stands in for a job of five ranks.
    ...     mine, subgroups = torch_ext.new_subgroups(2)
    ...     print(dist.get_process_group_ranks(mine), len(subgroups))
    [4] 3
    """
    if group_size is None:
        if not torch.cuda.is_available():
            raise ValueError("group_size defaults to the number of GPUs, and there are none: pass it")
        group_size = torch.cuda.device_count()
    ranks = _ranks_of(group)
    size = _checked_size(group_size, len(ranks))
    return dist.new_subgroups_by_enumeration(
        [ranks[first : first + size] for first in range(0, len(ranks), size)],
        timeout=timeout,
        backend=backend,
        pg_options=pg_options,
        group_desc=group_desc,
    )


class HierarchicalModelAverager(hierarchical_model_averager.HierarchicalModelAverager):
    """torch's `HierarchicalModelAverager`, in which the last group of a level may be smaller.

    `period_group_size_dict` maps periods, in rising order, to group sizes. The last size must be that of
    `process_group`. Each group averages over the ranks that it has, so every rank weighs the same.

    >>> import torch, torch_ext
    >>> from torch.distributed.optim import PostLocalSGDOptimizer
    >>> model = torch.nn.Linear(2, 2)
    >>> with torch_ext.dry_run(world_size=3) as log:  # Stands in for a job of three ranks.
    ...     averager = torch_ext.HierarchicalModelAverager({2: 2, 4: 3}, warmup_steps=1)
    ...     optimizer = PostLocalSGDOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), averager)
    ...     for step in range(5):
    ...         model(torch.ones(2)).sum().backward()
    ...         optimizer.step()
    >>> [list(call.group) for call in log]
    [[0, 1], [0, 1, 2]]
    """

    def __init__(
        self,
        period_group_size_dict: Mapping[int, int] | None = None,
        warmup_steps: int = 0,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        total = len(_ranks_of(process_group))
        sizes = {
            period: _checked_size(size, total) for period, size in (period_group_size_dict or {}).items()
        }
        periods = list(sizes)
        if periods != sorted(periods):
            raise ValueError(f"the periods in period_group_size_dict must rise, but are {periods}")
        # With the lower levels at full size, torch checks the other arguments and makes no subgroup.
        super().__init__(sizes | dict.fromkeys(periods[:-1], total), warmup_steps, process_group)
        for period, size in sizes.items():
            if size != total:
                self.period_process_group_dict[period], _ = new_subgroups(size, self.process_group)


def _ranks_of(group: dist.ProcessGroup | None) -> list[int]:
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} cannot split a group that it is not in")
    return dist.get_process_group_ranks(group)


def _checked_size(group_size: int, total: int) -> int:
    try:
        size = operator.index(group_size)
    except TypeError:
        raise TypeError(f"group_size must be an integer, not {group_size!r}") from None
    if size <= 0:
        raise ValueError(f"group_size ({size}) must be positive")
    if size > total:
        raise ValueError(f"group_size ({size}) must not exceed the world size ({total})")
    return size
