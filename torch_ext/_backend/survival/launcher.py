"""What the ranks and their parents under ``python -m torch_ext survive`` tell each other.

They use the store of torchrun's agent, which outlives them all.
"""

import contextlib
import functools
import os
from datetime import timedelta

import torch.distributed as dist

SUPERVISED = "MYEXT_SUPERVISED"
"""The variable that a parent sets for its rank."""


class Board:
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

    def note_shrink(self) -> None:
        self._store.set("shrinks", str(self.add(f"shrinks/{self.rank}")))

    def is_dropped(self) -> bool:
        """Whether the job has shrunk without this rank."""
        return self.count("shrinks") > self.count(f"shrinks/{self.rank}")

    def note_failure(self, stands: bool) -> None:
        self._store.set(f"failed/{self.rank}", str(int(stands)))

    def has_failed(self, rank: int) -> bool:
        return self.count(f"failed/{rank}") > 0


@functools.cache
def _board(pid: int) -> Board:
    """A forked child cannot share its parent's connection."""
    return Board()


def report_shrink() -> None:
    """Lets the parents of the ranks that were left out know that the job goes on."""
    if SUPERVISED in os.environ:
        with contextlib.suppress(dist.DistError):  # Without the store, they pass their ranks' failures on.
            _board(os.getpid()).note_shrink()


def hides_failure_of(rank: int, own_rank: int, size: int) -> bool:
    """For the set-up of a default group, which would else wait for a rank that failed on its way there."""
    if SUPERVISED not in os.environ:
        return False
    board = _board(os.getpid())
    return (board.rank, board.size) == (own_rank, size) and board.has_failed(rank)
