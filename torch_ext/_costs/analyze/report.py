"""The result of `analyze`, as a value, a table and JSON."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass

from torch_ext._costs.counter.op_families import does_arithmetic, may_be_heavy
from torch_ext._costs.pretend.collective import Collective
from torch_ext._text import cell, format_count, format_size, table, tally

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Report:
    """What one forward pass costs one rank. Printing it gives a table by module.

    Attributes:
        world_size, rank: the job and the rank that were analysed.
        flops_by_module: multiply-adds of each module with its submodules, by name. The model's name is "".
        collectives: every call, in order.
        unsupported_ops: how often each op ran that has no formula, and was counted as 0.

    >>> import json, torch, torch_ext
    >>> report = torch_ext.analyze(torch.nn.Linear(10, 1), torch.ones(100, 10))
    >>> report.flops, json.loads(report.to_json())["format_version"]
    (1000, 1)
    """

    world_size: int
    rank: int
    flops_by_module: dict[str, int]
    collectives: list[Collective]
    unsupported_ops: dict[str, int]

    @property
    def flops(self) -> int:
        """The model's multiply-adds on this rank. The arithmetic of reductions is not part of it."""
        return self.flops_by_module[""]

    def to_json(self) -> str:
        """The report as JSON text. Each group is listed once, and collectives refer to it by index."""
        groups = {
            group: index for index, group in enumerate(dict.fromkeys(c.group for c in self.collectives))
        }
        document = {
            "format_version": FORMAT_VERSION,
            "world_size": self.world_size,
            "rank": self.rank,
            "flops": self.flops,
            "flops_by_module": self.flops_by_module,
            "unsupported_ops": self.unsupported_ops,
            "groups": list(groups),
            "collectives": [vars(call) | {"group": groups[call.group]} for call in self.collectives],
        }
        return json.dumps(document, indent=2)

    def __str__(self) -> str:
        calls_of: dict[str, list[Collective]] = defaultdict(list)
        for call in self.collectives:
            for owner in owners(call.module or ""):
                calls_of[owner].append(call)
        rows = [
            _row(name, flops, calls_of[name])
            for name, flops in self.flops_by_module.items()
            if flops or calls_of[name] or not name
        ]
        lines = [
            f"One forward pass on rank {self.rank} of {self.world_size}. FLOPs are multiply-adds",
            *table(_HEADER, rows, _LEFT_ALIGNED),
        ]
        light = {
            op: n for op, n in self.unsupported_ops.items() if does_arithmetic(op) and not may_be_heavy(op)
        }
        if light:
            lines.append(f"Counted as 0 FLOPs: {tally(light)}")
        if notice := heavy_ops_notice(self.unsupported_ops):
            lines.append(f"Warning: {notice}")
        return "\n".join(lines)


def heavy_ops_notice(unsupported_ops: dict[str, int]) -> str | None:
    if heavy := {op: count for op, count in unsupported_ops.items() if may_be_heavy(op)}:
        return (
            f"the count leaves out ops that may be heavy: {tally(heavy)}. "
            "Give them a formula with torch.utils.flop_counter.register_flop_formula"
        )
    return None


def owners(module: str) -> list[str]:
    """The names from the model's down to `module`: "a.b" gives "", "a" and "a.b"."""
    parts = module.split(".") if module else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


_HEADER = ("module", "FLOPs", "collectives", "input", "output", "ring sends", "reduce FLOPs")
_LEFT_ALIGNED = ("module", "collectives")


def _row(name: str, flops: int, calls: list[Collective]) -> tuple[str, ...]:
    label = " " * (len(owners(name)) - 1) + (cell(name) or "(model)")
    if not calls:
        return (label, format_count(flops), "", "", "", "", "")
    return (
        label,
        format_count(flops),
        tally(Counter(call.kind for call in calls)),
        format_size(sum(call.input_bytes for call in calls)),
        format_size(sum(call.output_bytes for call in calls)),
        format_size(sum(call.ring_bytes for call in calls)),
        format_count(sum(call.reduce_flops for call in calls)),
    )
