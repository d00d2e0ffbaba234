"""Sizes, ranks and tables, as errors, reports and commands print them. It imports no torch."""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_MOST_RUNS = 8


def grouped(pairs: Iterable[tuple[_Key, _Value]]) -> dict[_Key, list[_Value]]:
    """The values by their key, in order, as for ranks that share a row."""
    groups: dict[_Key, list[_Value]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def printable(text: str) -> str:
    """Control characters become escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def cell(name: str) -> str:
    """A user's name for something, fit for a table."""
    return (name if name.isprintable() else repr(name)).replace("|", "\\|")


def spell(numbers: Iterable[int], noun: str = "rank", *, shortest_range: int = 4) -> str:
    """As in "rank 2" or "ranks 0, 1, 4-9"."""
    runs = _runs(sorted(numbers))
    parts = (
        f"{run[0]}-{run[-1]}" if len(run) >= shortest_range else ", ".join(map(str, run)) for run in runs
    )
    return f"{noun}{'s' * (sum(map(len, runs)) > 1)} {', '.join(parts)}"


def spell_briefly(ranks: Sequence[int]) -> str:
    """Fits a line however many there are, as in "ranks 0-2, 7" or "ranks 0, 8, ..., 56"."""
    strides = {b - a for a, b in itertools.pairwise(ranks)}
    if len(ranks) > 4 and len(strides) == 1 and strides != {1}:
        return f"ranks {ranks[0]}, {ranks[1]}, ..., {ranks[-1]}"
    shown = list(itertools.chain(*_runs(ranks)[:_MOST_RUNS]))
    more = len(ranks) - len(shown)
    return spell(shown, shortest_range=3) + (f" and {more} more" if more else "")


def _runs(numbers: Sequence[int]) -> list[list[int]]:
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    return [[number for _, number in run] for _, run in runs]


def table(
    header: tuple[str, ...], rows: Sequence[tuple[str, ...]], left_aligned: Container[str]
) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: tuple[str, ...]) -> str:
        columns = zip(cells, widths, header, strict=True)
        padded = (
            text.ljust(width) if title in left_aligned else text.rjust(width)
            for text, width, title in columns
        )
        return f"| {' | '.join(padded)} |"

    return [line(header), line(tuple("-" * width for width in widths)), *map(line, rows)]


def tally(counts: dict[str, int]) -> str:
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())


def format_count(value: int) -> str:
    return _scaled(value, 1000, ("", "K", "M", "G", "T", "P"))


def format_size(value: int) -> str:
    return _scaled(value, 1024, (" B", " KiB", " MiB", " GiB", " TiB", " PiB"))


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    power = 0
    while round(value, 2) >= step and power < len(units) - 1:
        value, power = value / step, power + 1
    return f"{value:.2f}".rstrip("0").rstrip(".") + units[power]
