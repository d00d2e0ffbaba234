"""An estimated step in Chrome's Trace Event Format."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_ext._costs.plan.events import Compute, Posted


class Span(NamedTuple):
    start: float
    end: float
    event: Compute | Posted


def chrome_trace(spans: dict[int, list[Span]]) -> str:
    events = [event | {"pid": rank} for rank in sorted(spans) for event in _events(rank, spans[rank])]
    note = "Estimated by torch_ext.plan: a model, not a measurement"
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"note": note}})


def _events(rank: int, spans: list[Span]) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "tid": 0, "args": {"name": f"rank {rank} (estimated)"}}
    tracks: dict[object, int] = {}
    for span in sorted(spans, key=lambda span: span.start):
        # Whole nanoseconds, which is what Perfetto keeps: rounding must not make neighbours overlap.
        start, end, event = round(span.start * 1e9), round(span.end * 1e9), span.event
        if isinstance(event, Compute) and event.memory:
            yield {"ph": "C", "name": "memory", "tid": 0, "ts": start / 1000, "args": event.memory}
        if isinstance(event, Compute) and start == end and not event.flops:
            continue
        track, track_name, name, details = _compute(event) if isinstance(event, Compute) else _call(event)
        if track not in tracks:
            tracks[track] = len(tracks) + 1
            yield {"ph": "M", "name": "thread_name", "tid": tracks[track], "args": {"name": track_name}}
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        yield {"ph": "X", "name": name, "cat": event.phase, "tid": tracks[track], **times, "args": details}


def _compute(event: Compute) -> tuple[object, str, str, dict[str, Any]]:
    track = f"compute on stream {event.stream}" if event.stream else "compute"
    name = f"{event.phase} {event.module or ''}".rstrip()
    return event.stream, track, name, {"flops": event.flops, "bytes": event.moved_bytes}


def _call(call: Posted) -> tuple[object, str, str, dict[str, Any]]:
    assert call.cost is not None
    track = f"{call.group}, {call.ends[0]} to {call.ends[1]}" if call.ends else str(call.group)
    details = {name: getattr(call.cost, name) for name in ("module", "input_bytes", "output_bytes")}
    return (call.group, call.ends), track, call.kind, details | {"source": call.line}
