"""The result of `plan`, as a value and as JSON."""

import json
from dataclasses import dataclass, field

from torch_ext._costs.plan.events import Compute, Event, Posted
from torch_ext._costs.plan.play import Order
from torch_ext._costs.plan.printing import describe
from torch_ext._costs.plan.problems import Problem
from torch_ext._costs.plan.scopes import PHASES
from torch_ext._costs.plan.timing import Estimate, Hardware, estimate
from torch_ext._costs.pretend.collective import Collective

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class PlannedCollective(Collective):
    """A `Collective`, with its `phase`, its group's name, and the global rank of a message's `peer`."""

    phase: str
    group_name: str
    peer: int | None


@dataclass(frozen=True, kw_only=True)
class RankPlan:
    """One rank's step in the steady state.

    Attributes:
        flops: of "forward", "backward" and "optimizer", at two per multiply-add.
        recomputed_flops: the part of backward that repeats forward, as checkpointing does.
        collectives: every call, in order.
        peak_bytes: the most tensor memory alive at once.
        memory: those bytes by kind.
        unsupported_ops: how often each op ran that may be heavy but has no formula.
    """

    rank: int
    flops: dict[str, int]
    recomputed_flops: int
    collectives: list[PlannedCollective]
    peak_bytes: int
    memory: dict[str, int]
    unsupported_ops: dict[str, int]


def summarize(rank: int, log: list[Event], memory: dict[str, int], unsupported: dict[str, int]) -> RankPlan:
    computes = [event for event in log if isinstance(event, Compute)]
    return RankPlan(
        rank=rank,
        flops={phase: sum(each.flops for each in computes if each.phase == phase) for phase in PHASES},
        recomputed_flops=sum(each.recomputed_flops for each in computes),
        collectives=[
            PlannedCollective(
                **vars(call.cost), phase=call.phase, group_name=call.group.label, peer=call.peer
            )
            for call in log
            if isinstance(call, Posted) and call.cost
        ],
        peak_bytes=sum(memory.values()),
        memory=memory,
        unsupported_ops=unsupported,
    )


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a training step costs, and why it would hang. Printing it gives short tables.

    Attributes:
        world_size: the size of the pretend job.
        ranks: the figures of each rank that was asked for, unless a problem kept it from finishing.
        problems: each with its `kind`, the `ranks` involved and a `message`.

    >>> import torch, torch.distributed as dist, torch_ext
    >>> def step():
    ...     if dist.get_rank() > 0:
    ...         dist.all_reduce(torch.ones(3))
    >>> (problem,) = torch_ext.plan(lambda: step, world_size=4, ranks="all").problems
    >>> problem.message.splitlines()[0]
    "a call on group 'default' (ranks 0-3) is never made by rank 0"
    """

    world_size: int
    ranks: list[RankPlan]
    problems: list[Problem]
    _order: Order = field(repr=False, compare=False)

    def to_json(self) -> str:
        """The plan as JSON text. Each group is listed once, and collectives refer to it by index."""
        groups: dict[tuple[int, ...], int] = {}
        indices: dict[int, int] = {}  # By identity, since hashing a group takes as long as it is large.
        for call in (call for rank in self.ranks for call in rank.collectives):
            if id(call.group) not in indices:
                indices[id(call.group)] = groups.setdefault(call.group, len(groups))
        document = {
            "format_version": FORMAT_VERSION,
            "world_size": self.world_size,
            "groups": list(groups),
            "ranks": [
                vars(rank)
                | {"collectives": [vars(c) | {"group": indices[id(c.group)]} for c in rank.collectives]}
                for rank in self.ranks
            ],
            "problems": [vars(problem) for problem in self.problems],
        }
        return json.dumps(document, indent=2)

    def estimate(self, hardware: Hardware) -> Estimate:
        """A model of the step's time on `hardware`. Its `to_chrome_trace()` shows the step."""
        if not isinstance(hardware, Hardware):
            raise TypeError(f"myext: estimate needs a torch_ext.Hardware, but got {type(hardware).__name__}")
        if self.problems:
            raise ValueError(f"myext: this step would never end: {self.problems[0].message}")
        return estimate(self._order, hardware)

    def __str__(self) -> str:
        return describe(self)
