"""`shrink`: the survivors become the default group."""

import contextlib
import gc
import numbers
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_ext._backend import relabel
from torch_ext._backend.inspection import detector_of
from torch_ext._backend.lookup import find_backend
from torch_ext._backend.register import ready_backend
from torch_ext._backend.survival.agreement import Agreement, Request, Successor
from torch_ext._compat import groups, temporary
from torch_ext._text import spell

# A rank that has not come by then may be blocked in a call that needs this one. Before, it may be finishing
# one that this rank has finished, and a failure would spoil that.
_SECONDS_BEFORE_WAKING = 1.0
_SECONDS_BEFORE_WAKING_AFTER_A_LOSS = 0.1
# After the commit torch must wait for no rank: neither in its barrier, nor for the gloo of its debug mode.
_WITHOUT_WAITING = {"TORCH_DIST_INIT_BARRIER": "0", "TORCH_GLOO_LAZY_INIT": "1"}


def shrink(*, min_ranks: int | None = None, timeout: timedelta | None = None) -> list[int]:
    """Replaces the default group with one of its surviving ranks, and returns their old ranks.

    Every survivor calls it. They are renumbered in order, and all other groups are destroyed. A rank that
    lives but has not called within `timeout`, by default the group's, is dropped. That takes `min_ranks`
    ranks, by default half of those that may be alive.

    It raises ``DistBackendError`` on a rank that was dropped, if too few are left, and if the store is lost.
    The old groups then remain.

    >>> import torch.distributed as dist, torch_ext
    >>> _ = torch_ext.ensure_process_group()
    >>> torch_ext.shrink()
    [0]
    >>> dist.destroy_process_group()
    """
    world = groups.default_group()
    backend = find_backend(world)
    if backend is None:
        raise ValueError('shrink needs a default group made with backend="myext" or under MYEXT_REPLACE')
    _check_arguments(min_ranks, timeout, world.size())
    on_gloo = [
        device
        for device, name in relabel.backend_by_device(relabel.name_of(world)).items()
        if name == "gloo" and name not in backend._aliases
    ]
    request = Request(
        timeout, min_ranks and int(min_ranks), with_gloo=bool(on_gloo), while_waiting=_Waker(world)
    )
    successor = Agreement(world, backend, request).reach()
    _replace_default_group(successor, on_gloo)
    return successor.members


def _check_arguments(min_ranks: int | None, timeout: timedelta | None, size: int) -> None:
    if isinstance(min_ranks, bool) or not isinstance(min_ranks, numbers.Integral | None):
        raise TypeError(f"shrink: min_ranks must be an integer, got {min_ranks!r}")
    if min_ranks is not None and not 1 <= min_ranks <= size:
        raise ValueError(f"shrink: min_ranks must be from 1 to the world size of {size}, got {min_ranks}")
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"shrink: timeout must be a datetime.timedelta, got {timeout!r}")
    if timeout is not None and timeout <= timedelta(0):
        raise ValueError(f"shrink: timeout must be positive, got {timeout.total_seconds():g} s")


class _Waker:
    """Fails this rank's groups once, so that the ranks that wait in them come to the shrink."""

    def __init__(self, world: dist.ProcessGroup) -> None:
        self._world = world
        self._has_woken = False

    def __call__(self, seconds: float) -> None:
        if self._has_woken or seconds < _SECONDS_BEFORE_WAKING_AFTER_A_LOSS:
            return
        rank, fates = self._world.rank(), detector_of(self._world).fates()
        if not fates and seconds < _SECONDS_BEFORE_WAKING:
            return
        self._has_woken = True
        dead = sorted(other for other, fate in fates.items() if fate == "died")
        message = (
            f"myext: {f'{spell(dead)} died, and ' if dead else ''}rank {rank} has begun to shrink the job"
        )
        lost = {other: fate for other, fate in fates.items() if fate in ("died", "exited", "late")}
        for backend in filter(None, map(find_backend, list(groups.members_by_group()))):
            with contextlib.suppress(dist.DistBackendError):  # It was aborted.
                lacks_one = not lost.keys().isdisjoint(backend.options.global_ranks_in_group)
                backend._fail(message, lost if lacks_one else {**lost, rank: "shrinking"})


def _replace_default_group(successor: Successor, on_gloo: list[str]) -> None:
    """Destroys all groups, and has torch make the default one from backends that are connected already."""
    old, backend = groups.default_group(), successor.backend
    assert backend
    name, config, device = relabel.name_of(old), dist.get_backend_config(old), old.bound_device_id
    defaults_to_gloo = old.name() == "gloo"
    others = [
        f"{kind}:{each}" for kind, each in relabel.backend_by_device(name).items() if kind not in on_gloo
    ]
    store = dist.PrefixStore(f"myext/{backend._token}", groups.root_store(old))
    for group in list(c10d._world.pg_map):
        group.abort()  # Their pending work may need the dead.
    disarm_reducers()
    dist.destroy_process_group()
    with (
        temporary.environment(_WITHOUT_WAITING),
        temporary.variable(ready_backend, backend),
        temporary.attribute(sys, "excepthook", sys.excepthook),  # Or each line would get a second "[rank]".
    ):
        dist.init_process_group(
            ",".join(others) if on_gloo else name,
            store=store,
            rank=backend.rank(),
            world_size=backend.size(),
            timeout=backend.options._timeout,
        )
    new = groups.default_group()
    for kind in on_gloo:
        new._register_backend(torch.device(kind), dist.ProcessGroup.BackendType.GLOO, successor.gloo)
    if defaults_to_gloo:  # torch has chosen among the others.
        new._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    relabel.rename(new, name)
    c10d._world.pg_backend_config[new] = config
    if device:  # Given to torch, it would connect the ranks again.
        new.bound_device_id = device


def disarm_reducers() -> None:
    """A DDP whose backward pass has failed still awaits gradients, and would raise at those of its successor.

    Any reference keeps it alive, such as a saved exception, and nothing but the heap lists it.
    """
    for attributes in gc.get_referrers(*c10d._world.pg_map):
        if type(attributes) is dict and isinstance(reducer := attributes.get("reducer"), dist.Reducer):
            reducer._reset_state()
