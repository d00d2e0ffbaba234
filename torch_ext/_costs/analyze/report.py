"""The result of `analyze`, as a value, a table and JSON."""

import json
from dataclasses import dataclass, field

from torch_ext._costs.analyze.table import module_table
from torch_ext._costs.counter.op_families import does_arithmetic, may_be_heavy
from torch_ext._costs.pretend.collective import Collective
from torch_ext._text import tally

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Report:
    """What one forward pass costs one rank. Printing it gives a table by module.

    Attributes:
        world_size, rank: the job and the rank that were analysed.
        flops_by_module: multiply-adds of each module with its submodules, by name. The model's name is "".
        flops_by_operator: the model's multiply-adds by operator, such as "conv" or "linear".
        activations_by_module: the elements in the results of products and convolutions.
        parameters_by_module: the elements of parameters. A DTensor counts whole.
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
    flops_by_operator: dict[str, int] = field(default_factory=dict)
    activations_by_module: dict[str, int] = field(default_factory=dict)
    parameters_by_module: dict[str, int] = field(default_factory=dict)
    collectives: list[Collective]
    unsupported_ops: dict[str, int]

    @property
    def flops(self) -> int:
        """The model's multiply-adds on this rank. The arithmetic of reductions is not part of it."""
        return self.flops_by_module[""]

    @property
    def activations(self) -> int:
        """The elements in the results of the model's products and convolutions, on this rank."""
        return self.activations_by_module.get("", 0)

    @property
    def parameters(self) -> int:
        """The elements of the model's parameters."""
        return self.parameters_by_module.get("", 0)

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
            "flops_by_operator": self.flops_by_operator,
            "activations": self.activations,
            "activations_by_module": self.activations_by_module,
            "parameters": self.parameters,
            "parameters_by_module": self.parameters_by_module,
            "unsupported_ops": self.unsupported_ops,
            "groups": list(groups),
            "collectives": [vars(call) | {"group": groups[call.group]} for call in self.collectives],
        }
        return json.dumps(document, indent=2)

    def __str__(self) -> str:
        return self.table()

    def table(self, depth: int | None = None) -> str:
        """The costs by module, down to `depth` levels below the model: by default, as many as fit a screen.

        Numbered blocks with equal costs share their rows.
        """
        if depth is not None and (type(depth) is not int or depth < 0):
            raise ValueError(f"myext: depth must be None or a whole number of at least 0, but is {depth!r}")
        lines = [
            f"One forward pass on rank {self.rank} of {self.world_size}. FLOPs are multiply-adds",
            *module_table(self.flops_by_module, self.collectives, depth),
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
