"""A job's status in words."""

import statistics
from collections.abc import Iterator, Sequence

from torch_ext._cli.status.model import Frame, JobStatus, Rank, Wait
from torch_ext._text import format_size, grouped, printable, spell

_FRAMES_OF_BYSTANDERS = 4
_MOST_PIDS = 8
_CONDITIONS = {
    "stopped": "stopped",
    "gone": "gone: exited or died",
    "unresponsive": "not answering: stopped, or cut off",
    "absent": "not there yet: still starting, held up in earlier code, or never launched",
    "unknown": "out of sight",
}


def describe(job: JobStatus) -> str:
    return "\n".join(map(printable, _Description(job).lines()))


class _Description:
    def __init__(self, job: JobStatus) -> None:
        self._job = job
        self._host_of = {rank.rank: rank.host for rank in job.ranks}
        remote = any(not rank.pid and rank.state not in ("gone", "absent") for rank in job.ranks)
        self._spans_hosts = remote or len(set(self._host_of.values()) - {None}) > 1
        self._moving = [rank for rank in job.ranks if rank.calls_per_second]

    def lines(self) -> Iterator[str]:
        job = self._job
        yield f"job of {job.size} rank{'s' * (job.size > 1)}, {self._verdict()}"
        for error in job.errors:
            yield f"  {error.removeprefix('myext: ')}"
        rows = self._shares() if job.state == "moving" else self._rows()
        width = max((len(who) for who, _ in rows if len(who) <= 24), default=0)
        for who, (first, *rest) in rows:
            yield f"  {who:{width}}  {first}"
            yield from (f"  {'':{width}}  {line}" for line in rest)
        if self._moving and job.state != "moving":
            yield f"  meanwhile {spell(rank.rank for rank in self._moving)}: {self._rates()}"
        # A job whose steps take seconds looks stuck, and this tells whether one rank is always the late one.
        worst = max(job.ranks, key=lambda rank: rank.seconds_waited_for)
        share = worst.seconds_waited_for / (sum(rank.seconds_waited_for for rank in job.ranks) or 1)
        if share > 1 / 3 and worst.seconds_waited_for >= max(1, job.stuck_seconds or 0):
            whom = self._with_hosts([worst.rank])
            yield f"  in the calls so far, {share:.0%} of the waiting was for {whom}"
        for rank in job.ranks:
            if rank.flight_record:
                yield f"  rank {rank.rank} wrote {rank.flight_record}"

    def _verdict(self) -> str:
        job = self._job
        if job.state == "moving":
            return f"moving: {self._rates()}"
        if job.stuck_seconds is None:
            return "idle: no rank is making calls or waiting in one" if job.state == "idle" else job.state
        stuck = f"stuck for {job.stuck_seconds:.{int(job.stuck_seconds < 10)}f} s"
        if job.cycle:
            first, *rest = (self._with_hosts([rank]) for rank in [*job.cycle, job.cycle[0]])
            return f"{stuck} in a deadlock: {first} waits for {', which waits for '.join(rest)}"
        if not job.roots:
            return f"{stuck}: no rank is known to be late"
        waiting = [rank.rank for rank in job.ranks if rank.waits and rank.rank not in job.roots]
        if not waiting:
            return f"{stuck}: calls are pending for {self._with_hosts(job.roots)}"
        everyone = len(waiting) > 1 and len(waiting) + len(job.roots) == job.size
        who = "all wait" if everyone else f"{spell(waiting)} wait{'s' * (len(waiting) == 1)}"
        return f"{stuck}: {who} for {self._with_hosts(job.roots)}"

    def _rates(self) -> str:
        calls = statistics.mean(rank.calls_per_second or 0 for rank in self._moving)
        size = statistics.mean(rank.bytes_per_second or 0 for rank in self._moving)
        return f"{_calls(calls)} and {_bytes(size)} on the average rank"

    def _shares(self) -> list[tuple[str, list[str]]]:
        rows = []
        shown = [rank for rank in self._job.ranks if rank.pid or rank.waiting_caused or rank.state != "alive"]
        for rank in shown:
            words = f"causes {rank.waiting_caused:4.0%} of the waiting"
            if rank.time_waiting is not None:
                words += f", waits {rank.time_waiting:4.0%} of its time, "
                words += f"{_calls(rank.calls_per_second or 0)}, {_bytes(rank.bytes_per_second or 0)}"
            elif rank.state in _CONDITIONS:
                words += f", is {_CONDITIONS[rank.state]}"
            rows.append((spell([rank.rank]), [f"{words}{self._where([rank])}"]))
        return rows

    def _rows(self) -> list[tuple[str, list[str]]]:
        """Ranks that do the same share a row. Those at the root come last, next to the prompt."""
        alike: dict[tuple[object, ...], list[Rank]] = {}
        for rank in sorted(self._job.ranks, key=lambda rank: rank.rank in self._job.roots):
            place = () if rank.blocking_waits else (rank.host, rank.state)
            alike.setdefault((*place, *self._lines_of(rank, 1, "")), []).append(rank)
        return [
            (spell(rank.rank for rank in ranks), self._lines_of(ranks[0], len(ranks), self._where(ranks)))
            for ranks in alike.values()
        ]

    def _lines_of(self, rank: Rank, count: int, where: str) -> list[str]:
        is_, waits, has = ("is", "waits", "has") if count == 1 else ("are", "wait", "have")
        lines = [f"{waits} in {self._call(wait)}" for wait in rank.blocking_waits]
        if not lines:
            doing = "making other calls" if rank.calls_per_second else "not in a collective"
            doing = "not blocked in a call" if rank.waits else doing
            lines = [f"{is_} {_CONDITIONS.get(rank.state, doing)}{where}"]
        lines += [f"{has} pending: {self._call(wait)}" for wait in rank.waits if not wait.blocking]
        if rank.rank in self._job.roots and rank.state == "alive" and not rank.stacks:
            lines.append("  run status on that host for the stack")
        culprits = self._job.roots + self._job.cycle
        for index, stack in enumerate(rank.stacks):
            in_full = index == 0 and (rank.rank in culprits or not culprits)
            if index:
                lines.append("  another thread:")
            lines += [f"  {_frame(frame)}" for frame in stack[: None if in_full else _FRAMES_OF_BYSTANDERS]]
        return lines

    def _call(self, wait: Wait) -> str:
        group = f"group {wait.group}" if wait.group.isdecimal() else f'"{wait.group}"'
        place = f"collective {wait.sequence} of {group}" if wait.sequence else f"in {group}"
        whom = f" for {self._with_hosts(wait.awaited)}" if wait.awaited and not wait.any_source else ""
        return f"{wait.call} ({place}){whom}{', in transit' * wait.in_transit}"

    def _where(self, ranks: Sequence[Rank]) -> str:
        first = ranks[0]
        pids = [rank.pid for rank in ranks if rank.pid]
        facts = [spell(pids, "pid")] if 0 < len(pids) <= _MOST_PIDS else []
        if self._spans_hosts and first.host:
            facts.append(f"on host {first.host}")
        if first.state not in (*_CONDITIONS, "alive") and self._job.state != "moving":
            facts.append(first.state)
        return f" ({', '.join(facts)})" if facts else ""

    def _with_hosts(self, ranks: Sequence[int]) -> str:
        if not self._spans_hosts:
            return spell(ranks)
        by_host = grouped((self._host_of.get(rank), rank) for rank in ranks)
        return " and ".join(
            spell(members) + (f" on host {host}" if host else "") for host, members in by_host.items()
        )


def _frame(frame: Frame) -> str:
    return f'File "{frame.file}", line {frame.line or "?"}, in {frame.function}'


def _calls(rate: float) -> str:
    return f"{rate:,.{int(rate < 10)}f} calls/s"


def _bytes(rate: float) -> str:
    return f"{format_size(round(rate))}/s"
