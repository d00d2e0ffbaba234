"""A model of a step's time: compute at a fixed rate, and calls at a latency and a bandwidth."""

import functools
import math
import numbers
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from torch_ext._costs.plan.events import Compute, Group, Mark, Posted, Wait, WaitForMark
from torch_ext._costs.plan.play import Order, Transfer
from torch_ext._costs.plan.trace import Span, chrome_trace
from torch_ext._text import table


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What `Plan.estimate` assumes, in FLOP/s, bytes per second and seconds.

    Attributes:
        flops: one device's peak, which MFU is a share of.
        efficiency: the share of that peak that matrix products reach.
        memory_bandwidth: of one device. Without it, ops that have no FLOPs take no time.
        bandwidth, latency: of one rank's link inside a host.
        ranks_per_host: consecutive ranks share a host. By default all do.
        network_bandwidth, network_latency: of one rank's link between hosts.
        streams: whether streams run side by side, as on a GPU. On a CPU they do not.

    >>> import torch, torch.distributed as dist, torch_ext
    >>> plan = torch_ext.plan(lambda: lambda: dist.all_reduce(torch.empty(250_000_000)), world_size=2)
    >>> plan.estimate(torch_ext.Hardware(flops=1e12, bandwidth=1e9, latency=0)).step_seconds
    1.0
    """

    flops: float
    bandwidth: float
    latency: float
    ranks_per_host: int | None = None
    network_bandwidth: float | None = None
    network_latency: float | None = None
    efficiency: float = 1.0
    memory_bandwidth: float | None = None
    streams: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "streams" or (value is None and getattr(Hardware, name, 0) is None):
                continue
            kind = numbers.Integral if name == "ranks_per_host" else numbers.Real
            if isinstance(value, bool) or not isinstance(value, kind):
                wanted = "an int" if kind is numbers.Integral else "a number"
                raise TypeError(f"myext: {name} must be {wanted}, but is {value!r}")
            may_be_zero = name.endswith("latency")
            if not math.isfinite(value) or value < 0 or (value == 0 and not may_be_zero):
                raise ValueError(
                    f"myext: {name} must be finite and {'>=' if may_be_zero else '>'} 0, but is {value}"
                )
        if self.efficiency > 1:
            raise ValueError(f"myext: efficiency must be at most 1, but is {self.efficiency}")
        network = (self.ranks_per_host, self.network_bandwidth, self.network_latency)
        if network.count(None) not in (0, len(network)):
            raise ValueError(
                "myext: give all of ranks_per_host, network_bandwidth and network_latency, or none"
            )


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A model of one step. The three parts of its time are means over the ranks that ran, and add up to it.

    Attributes:
        exposed_communication_seconds: data moves and nothing computes.
        idle_seconds: a rank waits for others, as in a pipeline's bubble.
        mfu: the FLOPs of forward and backward, without those recomputed, as a share of the device's peak.
    """

    step_seconds: float
    compute_seconds: float
    exposed_communication_seconds: float
    idle_seconds: float
    mfu: float
    _spans: dict[int, list[Span]] = field(repr=False, compare=False)

    def to_chrome_trace(self) -> str:
        """The step as JSON text that Perfetto opens: each rank's compute, calls and memory."""
        return chrome_trace(self._spans)

    def __str__(self) -> str:
        times = {
            "compute": self.compute_seconds,
            "communication not hidden": self.exposed_communication_seconds,
            "waiting for other ranks": self.idle_seconds,
            "step": self.step_seconds,
        }
        rows = [
            *((name, f"{1000 * time:,.2f} ms") for name, time in times.items()),
            ("MFU", f"{self.mfu:.1%}"),
        ]
        notice = "This is a model of the step's time, not a measurement."
        return "\n".join([notice, *table(("estimate", "per rank"), rows, ["estimate"])])


def estimate(order: Order, hardware: Hardware) -> Estimate:
    spans = _schedule(order, hardware)
    step = max((span.end for each in spans.values() for span in each), default=0.0)
    ranks = list(spans.values()) or [[]]
    computes = [[span for span in each if isinstance(span.event, Compute)] for each in ranks]
    computing, busy = (statistics.fmean(map(_covered, each)) for each in (computes, ranks))
    events = [span.event for each in ranks for span in each if isinstance(span.event, Compute)]
    useful = sum(each.flops - each.recomputed_flops for each in events if each.phase != "optimizer")
    return Estimate(
        step_seconds=step,
        compute_seconds=computing,
        exposed_communication_seconds=max(0.0, busy - computing),
        idle_seconds=max(0.0, step - busy),
        mfu=useful / len(ranks) / (step * hardware.flops) if step else 0.0,
        _spans=spans,
    )


def _covered(spans: Iterable[Span]) -> float:
    total = reached = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0.0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total


def _schedule(order: Order, hardware: Hardware) -> dict[int, list[Span]]:
    """All ranks start the measured step together, and the host is never what they wait for."""
    spans: dict[int, list[Span]] = {}
    clocks: dict[object, float] = defaultdict(float)  # Of each stream, and each group's or pair's link.
    times: dict[object, float] = defaultdict(float)  # When a mark is passed, and a call is ready or done.
    ranks_by_host = functools.cache(lambda group: _ranks_by_host(group.members, hardware))
    for entry in order:
        if isinstance(entry, Transfer):
            if calls := [call for call in entry.calls if call.cost]:
                link = calls[0].group, calls[0].ends
                start = max(clocks[link], *(times[call] for call in calls))
                clocks[link] = start + _duration(calls, hardware, ranks_by_host)
                for call in calls:
                    times[call] = clocks[link]
                    spans[call.rank].append(Span(start, clocks[link], call))
            continue
        rank, event = entry
        spans.setdefault(rank, [])
        stream = rank, event.stream if hardware.streams else 0
        if isinstance(event, Compute):
            start = clocks[stream]
            clocks[stream] += event.flops / (hardware.flops * hardware.efficiency)
            clocks[stream] += event.moved_bytes / (hardware.memory_bandwidth or math.inf)
            spans[rank].append(Span(start, clocks[stream], event))
        elif isinstance(event, Posted | Mark):
            times[event] = clocks[stream]
        elif isinstance(event, Wait | WaitForMark):
            clocks[stream] = max(clocks[stream], times[event.call if isinstance(event, Wait) else event.mark])
    return spans


def _duration(calls: list[Posted], hardware: Hardware, ranks_by_host: Callable[[Group], list[int]]) -> float:
    """The bytes of a ring at the slowest link's bandwidth, and the hops of a tree at its latency."""
    first = calls[0]
    hosts = _ranks_by_host(first.ends, hardware) if first.ends else ranks_by_host(first.group)
    if (size := sum(hosts)) == 1:
        return 0.0
    bandwidth, latency = hardware.bandwidth, hardware.latency
    if len(hosts) > 1:
        assert hardware.network_bandwidth is not None and hardware.network_latency is not None
        # A ring leaves a host only once, so the members there run a ring each, through their own links.
        links = 1 if first.kind in ("all_to_all", "gather", "scatter") else min(hosts)
        bandwidth = min(links * hardware.network_bandwidth, bandwidth if max(hosts) > 1 else math.inf)
        latency = hardware.network_latency
    hops = math.ceil(math.log2(size)) * (2 if first.kind == "all_reduce" else 1)
    return hops * latency + max(_busiest_link_bytes(call, size) for call in calls) / bandwidth


def _ranks_by_host(ranks: Sequence[int], hardware: Hardware) -> list[int]:
    each = hardware.ranks_per_host
    return list(Counter(rank // each for rank in ranks).values()) if each else [len(ranks)]


def _busiest_link_bytes(call: Posted, size: int) -> int:
    """As any one rank can tell it, since the root may not have run."""
    assert call.cost is not None
    match call.kind:
        case "gather":
            return call.cost.input_bytes * (size - 1)
        case "scatter":
            return call.cost.output_bytes * (size - 1)
        case "broadcast" | "reduce" | "recv":
            return call.cost.output_bytes
    return call.cost.ring_bytes
