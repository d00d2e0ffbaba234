"""The results of a run, as tables and as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from torch_ext._cli.bench.plan import LIMITS, PEERS, RIVALS, Case, exact_size
from torch_ext._text import grouped, table

FORMAT_VERSION = 1  # Raise it when a JSON field is removed or changes its meaning.

_LEGEND = """\
Microseconds per call: the median over {rounds} rounds of the slowest rank, +- half the interquartile range.
size: each rank's input. GB/s: myext's bus bandwidth. copy: a local copy. noop: a do-nothing backend."""


@dataclass(frozen=True)
class Setup:
    date: str
    versions: dict[str, str]
    cpu: str
    cores: int
    gpu: str | None
    ranks: int
    threads: int
    hosts: int
    pretend_hosts: int | None
    rounds: int
    network: str | None = None  # myext's engine between hosts.

    def __str__(self) -> str:
        hosts = f"{self.pretend_hosts} pretend" if self.pretend_hosts else self.hosts
        if self.network:
            hosts = f"{hosts}, myext on {self.network}"
        if "openmpi" in self.versions and (self.pretend_hosts or 1) > 1:
            hosts = f"{hosts}, Open MPI on TCP between all ranks"
        hardware = ", ".join(filter(None, (self.gpu, self.cpu, f"{self.cores} cores")))
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return (
            f"ranks: {self.ranks}, threads per rank: {self.threads}, hosts: {hosts}; {hardware}\n{versions}"
        )


@dataclass(frozen=True)
class Timing:
    """Seconds per call, one sample for each round."""

    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def quartiles(self) -> tuple[float, float]:
        if len(self.samples) == 1:
            return self.median, self.median
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return low, high

    def __str__(self) -> str:
        low, high = self.quartiles
        return f"{_number(self.median * 1e6)} {f'+-{(high - low) / 2 / self.median:.0%}':>5}"


@dataclass(frozen=True)
class Result:
    case: Case
    timings: dict[str, Timing]
    bus_bytes: float | None

    def bus_bandwidth(self, peer: str) -> float | None:
        """In GB/s."""
        if self.bus_bytes is None or peer in LIMITS or peer not in self.timings:
            return None
        return self.bus_bytes / self.timings[peer].median / 1e9

    def speedup(self, rival: str) -> float | None:
        """How many times faster myext is."""
        if not {"myext", rival} <= self.timings.keys():
            return None
        return self.timings[rival].median / self.timings["myext"].median


def by_series(results: Sequence[Result]) -> dict[str, list[Result]]:
    return grouped((result.case.series, result) for result in results)


def as_text(setup: Setup, results: Sequence[Result]) -> str:
    sections = [f"{setup}\n{_LEGEND.format(rounds=setup.rounds)}", _times_table(results)]
    for rival in RIVALS:
        compared = [result for result in results if result.speedup(rival)]
        if compared:
            sections.append(_speedup_table(rival, compared))
    return "\n\n".join(sections)


def as_json(setup: Setup, results: Sequence[Result]) -> str:
    def describe(result: Result, peer: str) -> dict[str, object]:
        timing = result.timings[peer]
        return {
            "median_us": timing.median * 1e6,
            "quartiles_us": [seconds * 1e6 for seconds in timing.quartiles],
            "samples_us": [seconds * 1e6 for seconds in timing.samples],
            "bus_gb_per_s": result.bus_bandwidth(peer),
        }

    rows = [
        {
            **dataclasses.asdict(result.case),
            "peers": {peer: describe(result, peer) for peer in result.timings},
        }
        for result in results
    ]
    document = {"format_version": FORMAT_VERSION, "setup": dataclasses.asdict(setup), "results": rows}
    return json.dumps(document, indent=1) + "\n"


def _times_table(results: Sequence[Result]) -> str:
    peers = [peer for peer in PEERS if any(peer in result.timings for result in results)]
    rows = [["operation", "size", *peers, "GB/s"]]
    for name, series in by_series(results).items():
        for result in series:
            size = exact_size(result.case.size) if result.case.size else ""
            times = [str(result.timings.get(peer, "-")) for peer in peers]
            rows.append(
                [name if result is series[0] else "", size, *times, _number(result.bus_bandwidth("myext"))]
            )
    return _align(rows)


def _speedup_table(rival: str, results: Sequence[Result]) -> str:
    """Operations without a size have one figure, which goes in a column without a heading."""
    sizes = sorted({result.case.size or 0 for result in results})
    rows = [[f"times faster than {rival}", *(exact_size(size) if size else "" for size in sizes)]]
    for name, series in by_series(results).items():
        speedups = {result.case.size or 0: _number(result.speedup(rival)) for result in series}
        rows.append([name, *(speedups.get(size, "") for size in sizes)])
    return _align(rows)


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _align(rows: list[list[str]]) -> str:
    header, *body = map(tuple, rows)
    return "\n".join(table(header, body, header[:1]))
