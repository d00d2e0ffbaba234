"""The backend's part in torch's `shrink_group`, where the program says whom to leave out."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_ext._backend import relabel
from torch_ext._backend.lookup import find_backend
from torch_ext._backend.survival.agreement import Agreement, Request
from torch_ext._backend.survival.shrink import disarm_reducers
from torch_ext._compat import groups
from torch_ext._compat.patch import Patch

if TYPE_CHECKING:
    from torch_ext._C import Backend


def shrink_backend(token: str, excluded: list[int], flags: int, nccl_options: Any) -> "Backend | None":
    """The C++ backend with this token calls it. torch has checked the ranks."""
    for group in groups.members_by_group():
        if (backend := find_backend(group)) and backend._token == token:
            break
    else:
        raise ValueError("myext: only a group that torch.distributed knows can be shrunk")
    agreement = Agreement(group, backend, Request(excluded=excluded, nccl_options=nccl_options))
    if flags & c10d.SHRINK_ABORT:
        rank = dist.get_rank()
        backend._fail(f"myext: rank {rank} called shrink_group with SHRINK_ABORT", {rank: "gave up"})
    _patch_torch()
    return agreement.reach().backend


@functools.cache
def _patch_torch() -> None:
    Patch.wrapping(c10d, "_finalize_shrunk_group", _finalize).apply()


def _finalize(
    finalize: Callable[..., dist.ProcessGroup],
    facts: Any,
    excluded: set[int],
    successor: Any,
    *args: Any,
    **kwargs: Any,
) -> dist.ProcessGroup:
    """Mends what `shrink_group` makes of a group of ours.

    torch registers the backend for one device, and as gloo or NCCL, to whose classes DDP then casts it. And
    it looks for the excluded group ranks among the global ranks.
    """
    old = facts["process_group"]
    if (backend := find_backend(old)) is None:
        return finalize(facts, excluded, successor, *args, **kwargs)
    name, members = relabel.name_of(old), dist.get_process_group_ranks(old)
    aliases = set(backend._aliases)
    served = {device: asked for device, asked in relabel.backend_by_device(name).items() if asked in aliases}
    if old is dist.group.WORLD:
        disarm_reducers()
    group = finalize(facts, excluded, successor, *args, **kwargs)
    kept = [member for rank, member in enumerate(members) if rank not in excluded]
    c10d._world.pg_group_ranks[group] = {member: rank for rank, member in enumerate(kept)}
    groups.serve_with(group, successor, served)
    if aliases != {backend.name()}:
        relabel.present_as(group, name, served)
    return group
