"""A plan as a few short tables. Ranks with the same figures share a column."""

import re
from collections import defaultdict
from collections.abc import Iterator

from torch_ext._costs.analyze.report import heavy_ops_notice
from torch_ext._costs.plan.figures import Figures, PlannedCollective, RankPlan
from torch_ext._costs.plan.memory import KINDS
from torch_ext._costs.plan.scopes import PHASES
from torch_ext._text import cell, format_count, format_size, grouped, printable, spell_briefly, table

_MOST_COLUMNS, _MOST_ROWS, _MOST_MODULES, _MOST_PROBLEMS = 4, 16, 8, 5
Columns = dict[str, RankPlan]


def describe(plan: Figures) -> str:
    what = "The whole" if plan.ranks and all(rank.step is None for rank in plan.ranks) else "One step"
    parts = [f"{what} of a job of {plan.world_size} rank{'s' * (plan.world_size > 1)} on {plan.device}"]
    alike = grouped((_figures(rank), rank) for rank in sorted(plan.ranks, key=lambda rank: rank.rank))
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
    if plan.guesses:
        lines = [*map(printable, plan.guesses[:_MOST_ROWS]), *["..."] * (len(plan.guesses) > _MOST_ROWS)]
        parts.append("\n  ".join(["The plan guessed the values that these lines read:", *lines]))
    if plan.notes:
        parts.append("\n".join(map(printable, plan.notes)))
    return "\n\n".join([*parts, *_fit(plan), *_verdict(plan)])


def _figures(rank: RankPlan) -> tuple:
    traffic = ((key, _sums(calls)) for key, calls in _traffic(rank).items())
    return *rank.flops.values(), *rank.memory.values(), *traffic


def _fit(plan: Figures) -> Iterator[str]:
    if not plan.memory_limit or not plan.ranks:
        return
    fullest = max(plan.ranks, key=lambda rank: rank.peak_bytes)
    alike = defaultdict(list)  # The same part of every layer gets one row.
    for name, size in fullest.memory_by_module.items():
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), size].append(name or "(the model itself)")
    most = sorted(alike.items(), key=lambda row: -row[0][1] * len(row[1]))[:_MOST_MODULES]
    rows = [
        (cell(f"{pattern} ({len(names)})" if names[1:] else names[0]), format_size(size * len(names)))
        for (pattern, size), names in most
    ]
    if rows:
        yield "\n".join(table(("modules", f"at the peak of rank {fullest.rank}"), rows, ["modules"]))
    over = {rank.rank for rank in plan.ranks_that_do_not_fit()}
    within = {rank.rank for rank in plan.ranks} - over
    limit, margin = format_size(plan.memory_limit), format_size(abs(plan.memory_limit - fullest.peak_bytes))
    fit = f"Fits in {limit}: {spell_briefly(sorted(within))}" + f", with {margin} to spare" * (not over)
    misfit = f"Does not fit in {limit}: {spell_briefly(sorted(over))}, by up to {margin}"
    yield "\n".join(f"{line}." for line, ranks in ((fit, within), (misfit, over)) if ranks)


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


def _traffic(rank: RankPlan) -> dict[tuple[str, int, str], list[PlannedCollective]]:
    return grouped(((call.group_name, len(call.group), call.kind), call) for call in rank.collectives)


def _sums(calls: list[PlannedCollective]) -> tuple[int, int, int]:
    data = sum(max(call.input_bytes, call.output_bytes) for call in calls)
    return len(calls), data, sum(call.ring_bytes for call in calls)


def _traffic_table(columns: Columns) -> list[str]:
    rows: list[tuple[str, ...]] = []
    for title, rank in columns.items():
        traffic = sorted(_traffic(rank).items(), key=lambda row: -_sums(row[1])[1])
        for (name, size, kind), calls in traffic[:_MOST_ROWS]:
            count, data, sent = _sums(calls)
            rows.append(
                (title, cell(name), str(size), kind, str(count), format_size(data), format_size(sent))
            )
            title = ""
        if len(traffic) > _MOST_ROWS:
            rows.append(("", f"{len(traffic) - _MOST_ROWS} smaller rows", *[""] * 5))
    header = ("traffic of", "group", "size", "kind", "calls", "data", "ring sends")
    return table(header, rows, ["traffic of", "group", "kind"]) if rows else []


def _verdict(plan: Figures) -> Iterator[str]:
    for problem in plan.problems[:_MOST_PROBLEMS]:
        yield f"Problem: {problem.message}"
    if len(plan.problems) > _MOST_PROBLEMS:
        yield f"The JSON has {len(plan.problems) - _MOST_PROBLEMS} more problems."
    if plan.problems:
        return
    found = "No hang or mismatch found" if plan.ranks_that_do_not_fit() else "No problems found"
    if plan.world_size > 1 and not plan.communicates:
        yield "Warning: the ranks communicate nothing, so each would train alone. There was nothing to check."
    elif len(plan.ranks) == plan.world_size:
        yield f"{found}."
    else:
        checked = spell_briefly(sorted(rank.rank for rank in plan.ranks))
        yield f"{found} on {checked}. Plan all ranks to check the job."
