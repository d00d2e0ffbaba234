"""What the ranks and their parents under ``python -m torch_ext survive`` tell each other.

They use the store of torchrun's agent, which outlives them all.
"""

import contextlib
import functools
import os
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

SUPERVISED = "MYEXT_SUPERVISED"
"""The variable that a parent sets for its rank."""


class LauncherStore:
    """Ranks are those that torchrun gave, whatever a shrink has made of them."""

    def __init__(self) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=30))
        run = [os.environ.get(f"TORCHELASTIC_{name}", "") for name in ("RUN_ID", "RESTART_COUNT")]
        self._store = dist.PrefixStore("/".join(["myext", "survive", *run]), store)

    def add(self, counter: str, amount: int = 1) -> int:
        return self._store.add(counter, amount)

    def count(self, counter: str) -> int:
        return self.add(counter, 0)

    def set_flag(self, flag: str, rank: int, value: bool) -> None:
        self._store.set(f"{flag}/{rank}", str(int(value)))
        self.has_flag(flag, rank)  # A set has no reply, and may be lost if the process ends.

    def has_flag(self, flag: str, rank: int) -> bool:
        return self.count(f"{flag}/{rank}") > 0


@functools.cache
def _connect(pid: int) -> LauncherStore:
    """A forked child cannot share its parent's connection."""
    return LauncherStore()


_launched_as: dict[str, list[int]] = {}
"""By the token of a default group that a shrink has made: the rank that torchrun gave each member."""


def report_dropped(world_token: str, dropped: Sequence[int], successor_token: str | None) -> None:
    """Tells the parents of these ranks of the default group that the job goes on without them.

    `successor_token` is that of the new default group, if there is one.
    """
    if SUPERVISED not in os.environ:
        return
    with contextlib.suppress(dist.DistError):  # Without the store, they pass their ranks' failures on.
        store = _connect(os.getpid())
        launched_as = _launched_as.get(world_token)
        if launched_as is None:
            if (store.rank, store.size) != (dist.get_rank(), dist.get_world_size()):
                return  # The program has numbered its ranks itself.
            launched_as = list(range(store.size))
        if successor_token:
            _launched_as[successor_token] = sorted({*launched_as} - {launched_as[rank] for rank in dropped})
        for rank in dropped:
            store.set_flag("dropped", launched_as[rank], True)


def hides_failure_of(rank: int, own_rank: int, size: int) -> bool:
    """For the set-up of a default group, which would else wait for a rank that failed on its way there."""
    if SUPERVISED not in os.environ:
        return False
    store = _connect(os.getpid())
    return (store.rank, store.size) == (own_rank, size) and store.has_flag("failed", rank)
