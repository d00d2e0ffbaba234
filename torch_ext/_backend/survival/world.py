"""`shrink`: the survivors become the default group."""

import contextlib
import numbers
from datetime import timedelta

import torch.distributed as dist

from torch_ext._backend import torch_options as backends
from torch_ext._backend.inspection import find_backend, witness_of
from torch_ext._backend.register import ready_backend
from torch_ext._backend.survival import replace_group as succession
from torch_ext._backend.survival.agreement import Agreement, Request
from torch_ext._compat import groups
from torch_ext._text import spell

# A rank that has not come by then may be blocked in a call that needs this one. Before, it may be finishing
# one that this rank has finished, and a failure would spoil that.
_SECONDS_BEFORE_WAKING = 1.0
_SECONDS_BEFORE_WAKING_AFTER_A_DEATH = 0.1


def shrink(*, min_ranks: int = 1, timeout: timedelta | None = None) -> list[int]:
    """Replaces the default group with one of its surviving ranks, and returns their old ranks.

    Every survivor calls it. They are renumbered in order, and all other groups are destroyed. A rank that
    lives but has not called within `timeout`, by default the group's, is dropped.

    It raises ``DistBackendError`` on a rank that was dropped, if fewer than `min_ranks` are left, and if the
    store is lost. The old groups then remain.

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
    request = Request(timeout, int(min_ranks), while_waiting=_Waker(world))
    successor, members = Agreement(world, backend, request).reach()
    token = ready_backend.set(successor)
    try:
        succession.replace_default_group(
            successor, f"myext/{successor._token()}", backends.timeout_of(successor.options)
        )
    finally:
        ready_backend.reset(token)
    return members


def _check_arguments(min_ranks: int, timeout: timedelta | None, size: int) -> None:
    if isinstance(min_ranks, bool) or not isinstance(min_ranks, numbers.Integral):
        raise TypeError(f"shrink: min_ranks must be an integer, got {min_ranks!r}")
    if not 1 <= min_ranks <= size:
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
        if self._has_woken or seconds < _SECONDS_BEFORE_WAKING_AFTER_A_DEATH:
            return
        dead = witness_of(self._world).dead()
        if not dead and seconds < _SECONDS_BEFORE_WAKING:
            return
        self._has_woken = True
        cause = f"{spell(sorted(dead))} died, and " if dead else ""  # As `Witness` reads it.
        for backend in filter(None, map(find_backend, list(groups.members_by_group()))):
            with contextlib.suppress(dist.DistBackendError):  # It was aborted.
                backend._fail(f"myext: {cause}rank {self._world.rank()} has begun to shrink the job")
