"""Replays a batch of calls. The backend that replays it may have no batches, and then needs none."""

import torch
import torch.distributed as dist

from torch_ext._compat import groups


def start_batch(group_name: str, device_type: str) -> None:
    group, device = groups.group_named(group_name), torch.device(device_type)
    if groups.backend_for(group, device).supports_coalescing:
        group._start_coalescing(device)


def end_batch(group_name: str, device_type: str) -> dist.Work | None:
    group, device = groups.group_named(group_name), torch.device(device_type)
    return group._end_coalescing(device) if groups.backend_for(group, device).supports_coalescing else None
