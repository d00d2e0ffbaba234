"""Draws a run: one panel for each operation, dtype and mode."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torch_ext._cli.bench.plan import LIMITS, PEERS, exact_size
from torch_ext._cli.bench.report import Result, Setup, by_series

_COLOURS = dict(zip(PEERS, ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#555555", "#aaaaaa"), strict=True))
_MAX_TICKS = 5


def draw(setup: Setup, results: Sequence[Result], path: str) -> None:
    panels = by_series(results)
    columns = min(len(panels), 3 if len(panels) <= 12 else 6)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(7, 4.2 * columns), 3.2 * rows + 0.6), layout="constrained")
    figure.suptitle(str(setup), fontsize="medium")
    for position, (title, series) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        axes.set(title=title, ylabel="microseconds (lower is better)")
        if series[0].case.size:
            _draw_curves(axes, series)
        else:
            _draw_bars(axes, series[0])
    figure.savefig(path, dpi=110)


def _draw_curves(axes: Axes, series: Sequence[Result]) -> None:
    sizes = [result.case.size or 0 for result in series]
    for peer in series[0].timings:
        timings = [result.timings[peer] for result in series]
        medians = [timing.median * 1e6 for timing in timings]
        axes.loglog(sizes, medians, ":" if peer in LIMITS else "o-", color=_COLOURS[peer], label=peer, ms=3)
        lows, highs = ([timing.quartiles[end] * 1e6 for timing in timings] for end in (0, 1))
        axes.fill_between(sizes, lows, highs, color=_COLOURS[peer], alpha=0.2, linewidth=0)
    ticks = sizes[:: math.ceil(len(sizes) / _MAX_TICKS)]
    axes.set_xticks(ticks, [exact_size(size) for size in ticks], fontsize="small")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    if series[0].timings:
        axes.legend(fontsize="small")


def _draw_bars(axes: Axes, result: Result) -> None:
    for peer, timing in result.timings.items():
        low, high = timing.quartiles
        spread = [[max(0, timing.median - low) * 1e6], [max(0, high - timing.median) * 1e6]]
        axes.bar_label(axes.bar(peer, timing.median * 1e6, yerr=spread, color=_COLOURS[peer]), fmt="{:,.1f}")
    axes.margins(y=0.12)
