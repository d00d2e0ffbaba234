"""Puts a shrunk group in the place of the old one in torch's table."""

import functools
import gc
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_ext._backend import relabel
from torch_ext._compat import groups


def replace_default_group(successor: Any, prefix: str, timeout: timedelta) -> None:
    """Destroys all groups, and has torch make the default one as it was asked for, with its keys at `prefix`.

    The creator must hand torch `successor`.
    """
    old = groups.default_group()
    name, device = relabel.name_of(old), old.bound_device_id
    store = dist.PrefixStore(prefix, groups.root_store(old))
    for group in list(c10d._world.pg_map):
        group.abort()  # Their pending work may need the dead.
    _disarm_reducers()
    dist.destroy_process_group()
    hook = sys.excepthook  # torch would add a second "[rank]" to each line of a traceback.
    try:
        dist.init_process_group(
            name, store=store, rank=successor.rank(), world_size=successor.size(), timeout=timeout
        )
    finally:
        sys.excepthook = hook
    if device:  # Given to torch, it would connect the ranks again, and could fail after they have agreed.
        groups.default_group().bound_device_id = device


def _disarm_reducers() -> None:
    """A DDP whose backward pass has failed still awaits gradients, and would raise at those of its successor.

    Any reference keeps it alive, such as a saved exception, and nothing but the heap lists it.
    """
    for attributes in gc.get_referrers(*c10d._world.pg_map):
        if type(attributes) is dict and isinstance(reducer := attributes.get("reducer"), dist.Reducer):
            reducer._reset_state()


@functools.cache
def complete_shrunk_groups_of(find_backend: Callable[[dist.ProcessGroup], Any]) -> None:
    """Mends what `shrink_group` makes of the groups in which `find_backend` finds one.

    torch registers the backend for one device, and as gloo or NCCL, to whose classes DDP then casts it. And
    it looks for the excluded group ranks among the global ranks.
    """
    finalize = c10d._finalize_shrunk_group

    def finalize_and_mend(
        group_info: Any, excluded: set[int], successor: Any, *flags: int
    ) -> dist.ProcessGroup:
        old = group_info["process_group"]
        if (backend := find_backend(old)) is None:
            return finalize(group_info, excluded, successor, *flags)
        name, members = relabel.name_of(old), dist.get_process_group_ranks(old)
        aliases = set(backend._aliases)
        served = {
            device: asked for device, asked in relabel.backend_by_device(name).items() if asked in aliases
        }
        if old is dist.group.WORLD:
            _disarm_reducers()
        group = finalize(group_info, excluded, successor, *flags)
        kept = [member for rank, member in enumerate(members) if rank not in excluded]
        c10d._world.pg_group_ranks[group] = {member: rank for rank, member in enumerate(kept)}
        groups.serve_with(group, successor, served)
        if aliases != {backend.name()}:
            relabel.present_as(group, name, served)
        return group

    c10d._finalize_shrunk_group = finalize_and_mend  # type: ignore[assignment]
