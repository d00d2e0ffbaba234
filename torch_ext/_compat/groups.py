"""torch's table of process groups, and what a group keeps to itself."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def default_group() -> dist.ProcessGroup:
    """Raises torch's own error if there is none."""
    return c10d._get_default_group()


def group_named(name: str) -> dist.ProcessGroup:
    return c10d._resolve_process_group(c10d.GroupName(name))


def members_by_group() -> Mapping[dist.ProcessGroup, Mapping[int, int]]:
    """For each of this rank's groups, oldest first, the map from global ranks to ranks in the group."""
    return c10d._world.pg_group_ranks


def backend_for(group: dist.ProcessGroup, device: torch.device) -> Any:
    return dist.ProcessGroup._get_backend(group, device)


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    return [backend_for(group, device) for device in group._device_types]


def serve_with(group: dist.ProcessGroup, backend: Any, devices: Iterable[str]) -> None:
    """Makes a plug-in's backend the group's own on these device types."""
    custom = dist.ProcessGroup.BackendType.CUSTOM
    for device in devices:
        group._register_backend(torch.device(device), custom, backend)
    group._set_default_backend(custom)


def root_store(group: dist.ProcessGroup) -> dist.Store:
    """The store behind all prefixes."""
    store = c10d._world.pg_map[group][1]
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def add_name(group: dist.ProcessGroup, name: str) -> None:
    """Lets functional collectives reach `group` by this name too, whichever group had it before."""
    with contextlib.suppress(RuntimeError):
        if group_named(name) is group:
            return
    # Not by c10d's name for it, which does nothing in a dry run.
    torch._C._distributed_c10d._unregister_process_group(c10d.GroupName(name))
    c10d._register_process_group(c10d.GroupName(name), group)


def open_batches() -> dict[dist.ProcessGroup, list[Any]]:
    """The groups inside `_coalescing_manager`, with the calls that each has put off."""
    return c10d._world.pg_coalesce_state
