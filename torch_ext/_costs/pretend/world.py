"""The job that torch.distributed shows to a thread in a dry run. Other threads keep the real one."""

import functools
import importlib
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_ext._compat.modes import is_capturing
from torch_ext._compat.patch import Hooks, Patch, applied, patches_for
from torch_ext._costs.pretend import tables
from torch_ext._graphs.calls.groups import is_default
from torch_ext._graphs.calls.local import active_mode
from torch_ext._graphs.jit.nn_functional import NN_FUNCTIONAL

_serial = itertools.count()
_thread = threading.local()


class World:
    """A private copy of torch's table of groups, in which new groups need no peers.

    It starts empty if it has `on_new_group`, which gets each subgroup that this rank joins, with the name
    that torch gave it and its members.
    """

    def __init__(
        self,
        size: int | None,
        rank: int | None,
        on_new_group: Callable[[dist.ProcessGroup, str, list[int]], None] | None = None,
    ) -> None:
        self.on_new_group = on_new_group
        outer = None if on_new_group else dist.group.WORLD
        outer_size, outer_rank = (outer.size(), outer.rank()) if outer else (1, 0)
        self.size = outer_size if size is None else _checked("world_size", size)
        self.rank = (outer_rank if outer_rank < self.size else 0) if rank is None else _checked("rank", rank)
        if self.size < 1:
            raise ValueError(f"myext: world_size must be at least 1, but is {self.size}")
        if not 0 <= self.rank < self.size:
            raise ValueError(
                f"myext: rank must be from 0 to {self.size - 1} at this world size, but is {rank}"
            )
        self.is_pretend = outer is None or (self.size, self.rank) != (outer_size, outer_rank)
        self._outer = outer
        # From torch 2.14 the pipeline stages of a "fake" group do not talk to each other.
        self._backend = dist.get_backend() if outer else "myext" if on_new_group else "fake"
        self._on_exit = ExitStack()
        self._members: dict[dist.ProcessGroup, tuple[int, ...]] = {}
        self.table: Any = tables.empty_table() if on_new_group else tables.copy_table()

    @contextmanager
    def entered(self) -> Iterator["World"]:
        with self._on_exit as stack:
            stack.enter_context(applied(_PATCHES))
            stack.callback(setattr, _thread, "world", getattr(_thread, "world", None))
            _thread.world = self
            # Its functions take the default group of the moment as their default, for good.
            self.table.default_pg = None
            importlib.import_module(NN_FUNCTIONAL)
            self.table.default_pg = self._default_group()
            yield self

    def _default_group(self) -> dist.ProcessGroup:
        # A group that is bound to a device makes subgroups by splitting, which communicates.
        if self._outer and not self.is_pretend and self._outer.bound_device_id is None:
            return self._outer
        group = self.new_group(self.size, self.rank, self._backend, "default_pg")
        ranks = {rank: rank for rank in range(self.size)}
        self.table.pg_group_ranks.update({old: ranks for old in self.table.pg_map if is_default(old)})
        return group

    def new_group(
        self, size: int, rank: int, backend: str, description: str | None, tag: str | None = None
    ) -> dist.ProcessGroup:
        name = f"dry_run_{next(_serial)}"
        group, store = tables.register_fake_group(name, size, rank, description or "undefined")
        self._on_exit.callback(torch._C._distributed_c10d._unregister_process_group, c10d.GroupName(name))

        tag = f"user:{tag}" if tag else f"ptd:{name}"
        self.table.pg_map[group] = (backend, store)
        self.table.pg_names[group] = name
        self.table.pg_backend_config[group] = f"cpu:{backend},cuda:{backend}"
        self.table.pg_to_tag[group] = tag
        for key in ("", tag):
            self.table.tags_to_pg.setdefault(key, []).append(group)
        return group

    def members(self, group: dist.ProcessGroup) -> tuple[int, ...]:
        """The global ranks in `group`. A default group from outside stands for this world's."""
        if group not in self._members:
            known = range(self.size) if is_default(group) else self.table.pg_group_ranks.get(group)
            if known is None:
                raise RuntimeError("myext: this group was destroyed, or was made by a dry run that has ended")
            if self.rank not in known or max(known) >= self.size:
                raise RuntimeError(
                    f"myext: the group of ranks {list(known)} was made outside this dry run, and does not "
                    f"fit rank {self.rank} in a world of {self.size}. Make the group inside the dry run"
                )
            self._members[group] = tuple(known)
        return self._members[group]


def _checked(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"myext: {name} must be an int or None, but is {value!r}")
    return value


def current_world() -> World | None:
    # Autograd's threads inherit the dispatch modes of the thread that called backward, and nothing else.
    return getattr(_thread, "world", None) or getattr(active_mode(), "world", None)


class _TableOfThread:
    def __getattr__(self, name: str) -> Any:
        return getattr(self._table(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._table(), name, value)

    @staticmethod
    def _table() -> Any:
        return world.table if (world := current_world()) else _table_patch.original


def _make_group(
    world: World,
    original: Any,
    size: int,
    rank: int,
    ranks: list[int],
    backend: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if world.rank not in ranks:
        return dist.GroupMember.NON_GROUP_MEMBER, None
    group = world.new_group(size, rank, backend, kwargs.get("group_desc"), kwargs.get("pg_tag"))
    if world.on_new_group:
        _store, name, *_ = args
        world.on_new_group(group, name, ranks)
    return group, world.table.pg_map[group][1]


def _size_or_rank(world: World, original: Any, group: dist.ProcessGroup, *, wants_size: bool) -> int:
    """Makes the groups that a model already holds agree with the pretend world."""
    if not is_default(group) and world.rank not in world.table.pg_group_ranks.get(group, ()):
        return original(group)
    members = world.members(group)
    return len(members) if wants_size else members.index(world.rank)


def _supports_coalescing(backend: Any) -> bool:
    """A graph keeps its batches: on NCCL, two ranks' single sends would wait for each other."""
    is_recorded = current_world() is not None and (is_capturing() or torch.jit.is_tracing())
    return is_recorded or _coalescing_patch.original.__get__(backend)


_coalescing_patch = Patch(
    torch._C._distributed_c10d.Backend, "supports_coalescing", property(_supports_coalescing)
)
_table_patch = Patch(c10d, "_world", _TableOfThread())
_HOOKS: Hooks = {
    (c10d, "_new_process_group_helper"): _make_group,
    (dist.ProcessGroup, "size"): functools.partial(_size_or_rank, wants_size=True),
    (dist.ProcessGroup, "rank"): functools.partial(_size_or_rank, wants_size=False),
    # A world's table lists real groups too, which must outlive destroy_process_group and an abort.
    (dist.ProcessGroup, "shutdown"): lambda *_: None,
    (dist.ProcessGroup, "abort"): lambda *_: None,
    (c10d, "_unregister_process_group"): lambda *_: None,
    (c10d, "_unregister_all_process_groups"): lambda *_: None,
}
_PATCHES = (_table_patch, _coalescing_patch, *patches_for(_HOOKS, current_world))
