"""The figures of a plan."""

from dataclasses import dataclass

from torch_ext._costs.plan.events import Compute, Posted
from torch_ext._costs.plan.link import Outcome
from torch_ext._costs.plan.problems import Problem
from torch_ext._costs.plan.scopes import PHASES
from torch_ext._costs.pretend.collective import Collective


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
        device: "cuda" if the rank has tensors there, or else "cpu". The memory is that device's.
        step: the number of the measured step, from 1. None for a script that has no optimizer.
        flops: of "forward", "backward" and "optimizer", at two per multiply-add.
        recomputed_flops: the part of backward that repeats forward, as checkpointing does.
        collectives: every call, in order.
        peak_bytes: the most tensor memory alive at once.
        memory: those bytes by kind.
        memory_by_module: those that a module owns or has made, fullest first.
        unsupported_ops: how often each op ran that may be heavy but has no formula.
    """

    rank: int
    device: str
    step: int | None
    flops: dict[str, int]
    recomputed_flops: int
    collectives: list[PlannedCollective]
    peak_bytes: int
    memory: dict[str, int]
    memory_by_module: dict[str, int]
    unsupported_ops: dict[str, int]


def summarize(rank: int, outcome: Outcome) -> RankPlan:
    computes = [event for event in outcome.log if isinstance(event, Compute)]
    return RankPlan(
        rank=rank,
        device=outcome.peak.device,
        step=outcome.step,
        flops={phase: sum(each.flops for each in computes if each.phase == phase) for phase in PHASES},
        recomputed_flops=sum(each.recomputed_flops for each in computes),
        collectives=[
            PlannedCollective(
                **vars(call.cost), phase=call.phase, group_name=call.group.label, peer=call.peer
            )
            for call in outcome.log
            if isinstance(call, Posted) and call.cost
        ],
        peak_bytes=sum(outcome.peak.by_kind.values()),
        memory=outcome.peak.by_kind,
        memory_by_module=outcome.peak.by_module,
        unsupported_ops=outcome.unsupported_ops,
    )


@dataclass(frozen=True, kw_only=True)
class Figures:
    """All that a `Plan` has found."""

    world_size: int
    device: str
    ranks: list[RankPlan]
    problems: list[Problem]
    guesses: list[str]
    notes: list[str]
    memory_limit: int | None
    communicates: bool

    def ranks_that_do_not_fit(self) -> list[RankPlan]:
        return [rank for rank in self.ranks if self.memory_limit and rank.peak_bytes > self.memory_limit]
