"""The table of a report, folded to fit a screen."""

import string
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch_ext._costs.analyze.statistics import owners
from torch_ext._costs.pretend.collective import Collective
from torch_ext._text import cell, format_count, format_size, grouped, spell_briefly, table, tally

_SCREEN_ROWS = 40
_HEADER = ("module", "FLOPs", "collectives", "input", "output", "ring sends", "reduce FLOPs")
_LEFT_ALIGNED = ("module", "collectives")


@dataclass
class _Module:
    name: str
    flops: int = 0
    calls: list[Collective] = field(default_factory=list)
    children: list["_Module"] = field(default_factory=list)

    def costs(self) -> tuple[int, str, int, int, int, int]:
        return (
            self.flops,
            tally(Counter(call.kind for call in self.calls)),
            sum(call.input_bytes for call in self.calls),
            sum(call.output_bytes for call in self.calls),
            sum(call.ring_bytes for call in self.calls),
            sum(call.reduce_flops for call in self.calls),
        )

    def outline(self, depth: int) -> tuple:
        """Equal for two modules that would print the same rows, but for their own names."""
        children = self.children if depth else ()
        return self.costs(), *((each.name[len(self.name) :], each.outline(depth - 1)) for each in children)


def module_table(flops_by_module: dict[str, int], calls: list[Collective], depth: int | None) -> list[str]:
    modules = _tree(flops_by_module, calls)
    deepest = max(len(owners(name)) - 1 for name in modules)
    shown = deepest if depth is None else depth
    rows = list(_rows(modules[""], "(model)", 0, shown))
    while depth is None and len(rows) > _SCREEN_ROWS and shown > 1:
        shown -= 1
        rows = list(_rows(modules[""], "(model)", 0, shown))
    columns = list(zip(_HEADER, *rows, strict=True))
    used = columns[:2] + [column for column in columns[2:] if set(column[1:]) - {"", "0", "0 B"}]
    header, *rows = zip(*used, strict=True)
    lines = table(header, rows, _LEFT_ALIGNED)
    if depth is None and shown < deepest:
        lines.append(f"Shown to depth {shown}. The report's table(depth={deepest}) has every module")
    return lines


def _tree(flops_by_module: dict[str, int], calls: list[Collective]) -> dict[str, _Module]:
    """The model, and the modules that cost anything."""
    calls_of = grouped((owner, call) for call in calls for owner in owners(call.module or ""))
    modules = {
        name: _Module(name, flops, calls_of.get(name, []))
        for name, flops in flops_by_module.items()
        if flops or name in calls_of or not name
    }
    for name, module in modules.items():
        if name:
            modules[next(each for each in owners(name)[-2::-1] if each in modules)].children.append(module)
    return modules


def _rows(module: _Module, label: str, level: int, depth: int) -> Iterator[tuple[str, ...]]:
    flops, kinds, *sizes, reduced = module.costs()
    traffic = (*map(format_size, sizes), format_count(reduced)) if kinds else ("",) * 4
    yield " " * level + label, format_count(flops), kinds, *traffic
    alike = defaultdict(list)
    for child in module.children if level < depth else ():
        stem = child.name.rstrip(string.digits)
        alike[stem, stem != child.name, child.outline(depth - level - 1)].append(child)
    for (stem, *_), blocks in alike.items():
        yield from _rows(blocks[0], _label(stem, blocks), level + 1, depth)


def _label(stem: str, blocks: list[_Module]) -> str:
    if len(blocks) == 1:
        return cell(blocks[0].name)
    numbers = spell_briefly([int(block.name[len(stem) :]) for block in blocks]).removeprefix("ranks ")
    return f"{cell(stem)}{{{numbers}}} (x{len(blocks)}, each)"
