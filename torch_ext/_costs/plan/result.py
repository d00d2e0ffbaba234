"""The result of `plan`, as a value and as JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch_ext._costs.plan.events import Posted
from torch_ext._costs.plan.figures import Figures, summarize
from torch_ext._costs.plan.link import Outcome
from torch_ext._costs.plan.play import Order
from torch_ext._costs.plan.printing import describe
from torch_ext._costs.plan.problems import Problem
from torch_ext._costs.plan.timing import Estimate, Hardware, estimate

FORMAT_VERSION = 1
_MOST_FILES = 3


@dataclass(frozen=True, kw_only=True)
class Plan(Figures):
    """What a training step costs, and why it would hang. Printing it gives short tables.

    Attributes:
        world_size: the size of the pretend job.
        device: "cuda" if any rank has tensors there, or else "cpu".
        ranks: the figures of each rank that was asked for, unless a problem kept it from finishing.
        problems: each with its `kind`, the `ranks` involved and a `message`.
        guesses: the lines that read a value which the plan had to guess.
        notes: what else a reader of the figures should know.
        communicates: whether any rank made a call with another.

    >>> import torch, torch.distributed as dist, torch_ext
    >>> def step():
    ...     if dist.get_rank() > 0:
    ...         dist.all_reduce(torch.ones(3))
    >>> (problem,) = torch_ext.plan(lambda: step, world_size=4, ranks="all").problems
    >>> problem.message.splitlines()[0]
    "a call on group 'default' (ranks 0-3) is never made by rank 0"
    """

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
            "device": self.device,
            "groups": list(groups),
            "ranks": [
                vars(rank)
                | {"collectives": [vars(c) | {"group": indices[id(c.group)]} for c in rank.collectives]}
                for rank in self.ranks
            ],
            "problems": [vars(problem) for problem in self.problems],
            **{key: getattr(self, key) for key in ("guesses", "notes", "memory_limit", "communicates")},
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


def plan_of(
    world_size: int,
    wanted: Sequence[int],
    outcomes: Mapping[int, Outcome],
    problems: list[Problem],
    order: Order,
    memory_limit: int | None,
) -> Plan:
    ranks = [summarize(rank, outcomes[rank]) for rank in wanted if rank in outcomes]
    finished = [outcomes[each.rank] for each in ranks]
    calls = (event for each in outcomes.values() for event in each.log if isinstance(event, Posted))
    return Plan(
        world_size=world_size,
        device="cuda" if any(each.device == "cuda" for each in ranks) else "cpu",
        ranks=ranks,
        problems=problems,
        guesses=list(dict.fromkeys(line for each in finished for line in each.guessed_at)),
        notes=list(dict.fromkeys(_notes(finished))),
        memory_limit=memory_limit,
        communicates=any(call.flow and len(call.group.members) > 1 for call in calls),
        _order=order,
    )


def _notes(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        yield from outcome.notes
    if paths := sorted({path for each in outcomes for path in each.left_alone}):
        more = f" and {len(paths) - _MOST_FILES} more" if len(paths) > _MOST_FILES else ""
        yield f"The plan did not write or remove {', '.join(paths[:_MOST_FILES])}{more}."
