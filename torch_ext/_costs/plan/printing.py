"""A plan as a few short tables. Ranks with the same figures share a column."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch_ext._costs.analyze.report import heavy_ops_notice
from torch_ext._costs.plan.memory import KINDS
from torch_ext._costs.plan.scopes import PHASES
from torch_ext._text import cell, format_count, format_size, spell_briefly, table

if TYPE_CHECKING:
    from torch_ext._costs.plan.result import Plan, PlannedCollective, RankPlan

_MOST_COLUMNS, _MOST_ROWS, _MOST_PROBLEMS = 4, 16, 5
Columns = dict[str, "RankPlan"]


def describe(plan: "Plan") -> str:
    parts = [f"One step of a job of {plan.world_size} rank{'s' * (plan.world_size > 1)}, in the steady state"]
    alike = defaultdict(list)
    for rank in sorted(plan.ranks, key=lambda rank: rank.rank):
        traffic = tuple((key, _sums(calls)) for key, calls in _traffic(rank).items())
        alike[(*rank.flops.values(), *rank.memory.values(), traffic)].append(rank)
    fullest = sorted(alike.values(), key=lambda ranks: -ranks[0].peak_bytes)[:_MOST_COLUMNS]
    columns = {
        spell_briefly([each.rank for each in ranks]): ranks[0] for ranks in alike.values() if ranks in fullest
    }
    if columns:
        parts += map("\n".join, filter(None, [_memory(columns), _flops(columns), _traffic_table(columns)]))
    if len(alike) > len(columns):
        parts.append("These ranks have the highest peaks. The JSON has the others too.")
    if notice := heavy_ops_notice({op: n for rank in plan.ranks for op, n in rank.unsupported_ops.items()}):
        parts.append(f"Warning: {notice}")
    return "\n\n".join([*parts, *_verdict(plan)])


def _memory(columns: Columns) -> list[str]:
    rows = [
        (kind.replace("_", " "), *(format_size(r.memory[kind]) for r in columns.values())) for kind in KINDS
    ]
    rows.append(("peak", *(format_size(rank.peak_bytes) for rank in columns.values())))
    return table(("memory", *columns), rows, ["memory"])


def _flops(columns: Columns) -> list[str]:
    rows = [(phase, *(format_count(rank.flops[phase]) for rank in columns.values())) for phase in PHASES]
    if any(rank.recomputed_flops for rank in columns.values()):
        rows.insert(2, (" of it recomputed", *(format_count(r.recomputed_flops) for r in columns.values())))
    rows.append(("total", *(format_count(sum(rank.flops.values())) for rank in columns.values())))
    return table(("FLOPs", *columns), rows, ["FLOPs"])


def _traffic(rank: "RankPlan") -> dict[tuple[str, int, str], list["PlannedCollective"]]:
    calls = defaultdict(list)
    for call in rank.collectives:
        calls[call.group_name, len(call.group), call.kind].append(call)
    return calls


def _sums(calls: list["PlannedCollective"]) -> tuple[int, int, int]:
    data = sum(max(call.input_bytes, call.output_bytes) for call in calls)
    return len(calls), data, sum(call.ring_bytes for call in calls)


def _traffic_table(columns: Columns) -> list[str]:
    rows: list[tuple[str, ...]] = []
    for title, rank in columns.items():
        for (name, size, kind), calls in sorted(_traffic(rank).items(), key=lambda row: -_sums(row[1])[1])[
            :_MOST_ROWS
        ]:
            count, data, sent = _sums(calls)
            rows.append(
                (title, cell(name), str(size), kind, str(count), format_size(data), format_size(sent))
            )
            title = ""
        if len(_traffic(rank)) > _MOST_ROWS:
            rows.append(("", f"{len(_traffic(rank)) - _MOST_ROWS} smaller rows", *[""] * 5))
    header = ("traffic of", "group", "size", "kind", "calls", "data", "ring sends")
    return table(header, rows, ["traffic of", "group", "kind"]) if rows else []


def _verdict(plan: "Plan") -> Iterator[str]:
    for problem in plan.problems[:_MOST_PROBLEMS]:
        yield f"Problem: {problem.message}"
    if len(plan.problems) > _MOST_PROBLEMS:
        yield f"The JSON has {len(plan.problems) - _MOST_PROBLEMS} more problems."
    if plan.problems:
        return
    if len(plan.ranks) == plan.world_size:
        yield "No problems found."
    else:
        checked = spell_briefly(sorted(rank.rank for rank in plan.ranks))
        yield f"No problems found on {checked}. Plan all ranks to check the job."
