"""Tables and figures, as reports and plans print them."""

from collections.abc import Container, Sequence


def printable(name: str) -> str:
    """A user's name for something, fit for a cell."""
    return (name if name.isprintable() else repr(name)).replace("|", "\\|")


def table(
    header: tuple[str, ...], rows: Sequence[tuple[str, ...]], left_aligned: Container[str]
) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: tuple[str, ...]) -> str:
        columns = zip(cells, widths, header, strict=True)
        padded = (
            cell.ljust(width) if title in left_aligned else cell.rjust(width)
            for cell, width, title in columns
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
