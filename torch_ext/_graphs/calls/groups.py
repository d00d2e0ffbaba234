"""Names a group by its members, because torch's own names are creation counters that differ between jobs."""

from contextvars import ContextVar

import torch.distributed as dist

from torch_ext._compat.groups import members_by_group

ANY = -1
ANY_RANK = ContextVar("any_rank", default=False)


def is_default(group: dist.ProcessGroup) -> bool:
    return group is dist.group.WORLD or group.group_desc == "default_pg"


def _subgroups_of(ranks: list[int]) -> list[dist.ProcessGroup]:
    """The subgroups with exactly these members, oldest first."""
    known = members_by_group().items()
    return [group for group, members in known if list(members) == ranks and not is_default(group)]


def describe(group: dist.ProcessGroup) -> tuple[list[int], int, int, int]:
    """The arguments of `find`.

    They are the members (none for the default group), the group's place among those that have these members,
    and the rank and world size that the graph is for.
    """
    if group not in members_by_group():
        raise RuntimeError(
            "myext: cannot trace a collective on a group that torch.distributed does not know. "
            "Make the group with init_process_group, new_group or a DeviceMesh"
        )
    job = ANY if ANY_RANK.get() else dist.get_rank(), dist.get_world_size()
    if is_default(group):
        return [], 0, *job
    ranks = dist.get_process_group_ranks(group)
    return ranks, _subgroups_of(ranks).index(group), *job


def find(ranks: list[int], index: int, rank: int, world_size: int) -> dist.ProcessGroup:
    """The group that `describe` described, if this process is the one that the graph was traced for."""
    if dist.group.WORLD is None:
        raise RuntimeError(
            f"myext: this graph communicates in a world of {world_size}, but there is no process group. "
            "Call init_process_group before running it"
        )
    if world_size != dist.get_world_size():
        raise RuntimeError(
            f"myext: this graph was traced at world size {world_size}, "
            f"but is running at world size {dist.get_world_size()}. Trace it again at this size"
        )
    if rank not in (ANY, dist.get_rank()):
        raise RuntimeError(
            f"myext: this graph was traced on rank {rank}, but is running on rank {dist.get_rank()}. "
            "Save one file per rank, or trace under torch_ext.trace_options(any_rank=True) "
            "if the graph is the same on every rank"
        )
    if not ranks:
        return dist.group.WORLD
    if not (candidates := _subgroups_of(ranks)):
        raise RuntimeError(
            f"myext: this graph communicates in the group of ranks {ranks}, but rank {dist.get_rank()} "
            f"is in no such group. Call dist.new_group({ranks}) before running it"
        )
    return candidates[min(index, len(candidates) - 1)]
