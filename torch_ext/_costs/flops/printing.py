"""fvcore's tables and its annotated model. Programs parse these, so every character is as there."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from torch_ext._costs.analyze.statistics import owners, parameter_count
from torch_ext._costs.flops.analysis import (
    ActivationCountAnalysis,
    Analysis,
    FlopCountAnalysis,
    log_unsupported,
)
from torch_ext._text import cell, grouped

_Cells = dict[str, str]
"""By column. A module's cell may be empty, which is not the same as having none."""

_UNITS = (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("K", 1e3))
_NUMBER = re.compile(r"\d+(\.\d+)?")
_LEGEND = (
    "N/A indicates a possibly missing statistic due to how the module was called. "
    "Missing values are still included in the parent's total.\n"
)


def parameter_count_table(model: nn.Module, max_depth: int = 3) -> str:
    """A table of the elements in each module, and the shape of each parameter, down to `max_depth`."""
    counts, shapes = parameter_count(model), _shapes(model)
    children = _children(counts)

    def rows(name: str, depth: int) -> Iterator[list[str]]:
        size = _scaled(counts[name], 1, _UNITS[2:], strips_zeros=False)
        yield [name or "model", shapes.get(name, size)]
        for child in children[name] if depth < max_depth else ():
            yield from rows(child, depth + 1)

    return _markdown(["name", "#elements or shape"], rows("", 0))


def flop_count_table(
    flops: FlopCountAnalysis,
    max_depth: int = 3,
    activations: ActivationCountAnalysis | None = None,
    show_param_shapes: bool = True,
) -> str:
    """A table of parameters and FLOPs by module, and of `activations` if given, down to `max_depth`.

    >>> import torch
    >>> print(flop_count_table(FlopCountAnalysis(torch.nn.Linear(100, 20), torch.ones(5, 100))))
    | module   | #parameters or shape   | #flops   |
    |:---------|:-----------------------|:---------|
    | model    | 2.02K                  | 10K      |
    | weight   | (20, 100)              |          |
    | bias     | (20,)                  |          |
    """
    parameters = "#parameters or shape" if show_param_shapes else "#parameters"
    analyses = _run_quietly({"#flops": flops, "#activations": activations})
    columns = {parameters: parameter_count(flops._model)} | {k: v.by_module() for k, v in analyses.items()}
    shown = {
        owner for counts in columns.values() for name in counts if counts[name] for owner in owners(name)
    }
    cells: dict[str, _Cells] = defaultdict(dict)
    for title, counts in columns.items():
        uncalled = analyses[title].uncalled_modules() if title in analyses else ()
        for name, count in counts.items():
            if name in shown or not name:
                cells[name][title] = "" if name in uncalled else _scaled(count, 3)
    for name, shape in _shapes(flops._model).items():
        if not show_param_shapes:
            cells.pop(name, None)
        elif name in cells:
            cells[name][parameters] = shape
    children = _children(cells)

    def merged(name: str) -> tuple[str, _Cells]:
        """A module and its only child share a row if their cells agree."""
        row = cells[name]
        while len(children[name]) == 1 and _agree(row, below := cells[children[name][0]]):
            name, row = children[name][0], {title: row[title] or below[title] for title in row}
        return name, row

    def rows(name: str, depth: int) -> Iterator[list[str]]:
        name, row = merged(name)
        blank = " " if depth else ""  # fvcore indents it, and so its column no longer passes for numbers.
        figures = ((row[title] or blank) if title in row else "" for title in columns)
        yield [name.removeprefix(f"{root}.") or "model", *figures]
        for child in children[name] if depth < max_depth else ():
            yield from rows(child, depth + 1)

    root, _ = merged("")
    return _markdown(["module", *columns], rows("", 0))


def flop_count_str(flops: FlopCountAnalysis, activations: ActivationCountAnalysis | None = None) -> str:
    """The model as it prints, with the parameters, FLOPs and `activations` of each module that has any."""
    analyses = _run_quietly({"#flops": flops, "#acts": activations})
    columns = {"#params": parameter_count(flops._model)} | {k: v.by_module() for k, v in analyses.items()}
    uncalled = {title: analysis.uncalled_modules() for title, analysis in analyses.items()}
    any_uncalled = set().union(*uncalled.values())

    def describe(name: str, module: nn.Module | None) -> str:
        if module is None:
            return "None"
        lines = extra.split("\n") if (extra := module.extra_repr()) else []
        if name in (any_uncalled or {""}) or any(counts[name] for counts in columns.values()):
            figures = (
                f"{title}: {'N/A' if name in uncalled.get(title, ()) else _scaled(counts[name], 2)}"
                for title, counts in columns.items()
            )
            lines.append(", ".join(figures))
        if not module._modules and len(lines) < 2:
            return f"{module._get_name()}({''.join(lines)})"
        for key, child in module._modules.items():
            lines += f"({key}): {describe(f'{name}.{key}' if name else key, child)}".split("\n")
        return "\n  ".join([f"{module._get_name()}(", *lines]) + "\n)"

    return (_LEGEND if any_uncalled else "") + describe("", flops._model)


def _run_quietly(analyses: dict[str, Analysis | None]) -> dict[str, Analysis]:
    """As in fvcore, printing turns the warnings off. But FLOPs that may be far too low are still logged."""
    given = {title: analysis for title, analysis in analyses.items() if analysis is not None}
    for title, analysis in given.items():
        would_warn = analysis._stats is None and analysis._enable_warn_unsupported_ops
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).tracer_warnings("none")
        if would_warn and title == "#flops":
            log_unsupported(analysis._analyze().heavy)
    return given


def _shapes(model: nn.Module) -> dict[str, str]:
    return {name: str(tuple(parameter.shape)) for name, parameter in model.named_parameters()}


def _children(names: Iterable[str]) -> defaultdict[str, list[str]]:
    return defaultdict(list, grouped((name.rpartition(".")[0], name) for name in names if name))


def _agree(row: _Cells, other: _Cells) -> bool:
    return row.keys() == other.keys() and all(len({row[key], other[key]} - {""}) < 2 for key in row)


def _scaled(
    count: float, decimals: int, units: Sequence[tuple[str, float]] = _UNITS, *, strips_zeros: bool = True
) -> str:
    """A unit is used from a tenth of it on."""
    for letter, unit in units:
        if abs(count) > unit / 10:
            digits = f"{count / unit:.{decimals}f}"
            return (digits.rstrip("0").rstrip(".") if strips_zeros else digits) + letter
    return str(count)


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    """As tabulate's "pipe" format, in which a column of nothing but numbers is aligned at their points."""
    columns = []
    for place, (title, *texts) in enumerate(zip(header, *rows, strict=True)):
        texts = [cell(text) for text in texts]
        is_numeric = any(texts) and all(_NUMBER.fullmatch(text) for text in texts if text)
        if is_numeric:
            texts = [f"{float(text):g}" if place and text else text for text in texts]
            tails = [len(text) - text.index(".") if "." in text else 0 for text in texts]
            texts = [text + " " * (max(tails) - tail) for text, tail in zip(texts, tails, strict=True)]
        width = max(len(title) + 2, *map(len, texts))
        title, *texts = (f" {text:{'>' if is_numeric else '<'}{width}} " for text in (title, *texts))
        dashes = "-" * (width + 1)
        columns.append([title, f"{dashes}:" if is_numeric else f":{dashes}", *texts])
    return "\n".join(f"|{'|'.join(line)}|" for line in zip(*columns, strict=True))
