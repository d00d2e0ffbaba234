"""`dry_run`: collectives answered locally and logged."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch_ext._compat.dispatch import OpOverload
from torch_ext._costs.pretend.collective import Collective, measure
from torch_ext._costs.pretend.patches import restoring
from torch_ext._costs.pretend.snapshot import Snapshot
from torch_ext._costs.pretend.world import World
from torch_ext._graphs.calls.call import Call, op_result
from torch_ext._graphs.calls.local import LocalAnswers, active_mode, answered, answering_locally
from torch_ext._graphs.enable import enable_tracing


class Logger(LocalAnswers):
    """Logs each collective, here and in the dry runs around this one."""

    def __init__(self, world: World, *, communicate: bool = False) -> None:
        super().__init__()
        self.world = world
        self.communicate = communicate
        self.log: list[Collective] = []
        self.snapshot = Snapshot()
        self.running_modules: list[str] = []
        outer = None if communicate else active_mode()  # What is passed on reaches the outer one by itself.
        self._logs: list[list[Collective]] = [self.log, *(outer._logs if isinstance(outer, Logger) else [])]

    def on_collective(self, call: Call, op: OpOverload, args: Sequence[Any]) -> Any:
        group = self.world.members(call.group)
        rank = group.index(self.world.rank)
        result = op(*args) if self.communicate else op_result(op, args, answered(call, len(group), rank))
        collective = measure(call, group, rank, self.running_modules[-1] if self.running_modules else None)
        for log in self._logs:
            log.append(collective)
        return result


@contextmanager
def dry_run(world_size: int | None = None, rank: int | None = None) -> Iterator[list[Collective]]:
    """Answers this thread's collectives locally, as if every peer held this rank's data, and logs them.

    It works in a live job, whose peers notice nothing, and with no process group at all. Inside the block
    ``torch.distributed`` reports `world_size` and `rank`, and new groups need no peers. DDP and FSDP
    wrappers and pipeline schedules are left ready for their next real step.

    Args:
        world_size: the size of the job to pretend. By default the real one, or 1 if there is none.
        rank: the rank to pretend. By default the real one if it fits, or 0.

    Yields:
        A list that gains a `Collective` for each call.

    >>> import torch, torch.distributed as dist, torch_ext
    >>> with torch_ext.dry_run(world_size=8) as log:
    ...     x = torch.ones(2)
    ...     dist.all_reduce(x)
    >>> x, [(call.kind, call.input_bytes) for call in log]
    (tensor([8., 8.]), [('all_reduce', 8)])
    """
    enable_tracing()
    with World(world_size, rank).entered() as world:
        logger = Logger(world)
        with restoring(logger.snapshot), answering_locally(logger):
            yield logger.log
