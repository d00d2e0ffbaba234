"""Puts the ranks' answers together into the status of their job."""

import functools
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch_ext._backend.segment import Seat, notice_in
from torch_ext._cli.status import processes
from torch_ext._cli.status.finder import Job
from torch_ext._cli.status.model import JobStatus, Rank, Wait
from torch_ext._cli.status.questions import Answers, ask
from torch_ext._cli.status.stacks import parse_stacks, waits_for_threads
from torch_ext._cli.status.wait_graph import awaited_by, find_cycle, find_roots

_WINDOW = 0.6
"""Rates are taken over about this many seconds."""
_STANDSTILL = 0.4
"""Longer than the ranks' answers lie apart, so that the calls which count were all open at one time."""

Reply = dict[str, Any]


def examine(jobs: Sequence[Job], dump: bool = False) -> list[JobStatus]:
    """Takes under a second, and two at most when ranks or hosts are silent. A dump comes on top."""
    if not jobs:
        return []
    seats = [seat for job in jobs for seat in job.seats.values()]
    start = time.monotonic()
    before = ask(seats, ["counters"], _WINDOW)
    time.sleep(max(0, start + _WINDOW - time.monotonic()))
    now = ask(seats, ["counters", "waits"], 0.9)
    examinations = [_Examination(job, before, now) for job in jobs]
    stacks = ask([seat for each in examinations for seat in each.suspects()], ["stacks"], 1)
    dumps = ask(now, ["dump"], 10) if dump else {}
    statuses = [each.conclude(stacks, dumps) for each in examinations]
    return [status for status in statuses if status.ranks]  # A set-up may have ended meanwhile.


class _Examination:
    def __init__(self, job: Job, before: Answers, now: Answers) -> None:
        self._job = job
        self._ranks = {rank: _rank_in(seat, answered=seat in now) for rank, seat in job.seats.items()}
        self._replies = {rank: now[seat]["waits"] for rank, seat in job.seats.items() if seat in now}
        self._errors = list(
            dict.fromkeys(error for each in self._replies.values() for error in each["errors"])
        )
        self._on_other_threads: list[tuple[Rank, Wait]] = []
        self._wanted: dict[int, list[Wait]] = {}
        self._add_hosts()
        self._add_rates(before, now)
        for rank, reply in self._replies.items():
            for fields in reply["waits"]:
                self._add_wait(self._ranks[rank], fields)
        for reply in self._replies.values():
            for row in reply["remote"]:
                self._add_remote(row)
        self._add_set_ups()

    def suspects(self) -> list[Seat]:
        """The ranks whose stacks may explain something."""
        if self._is_moving and not (self._wanted or self._blocked()):
            return []
        cycle = find_cycle(self._blocked())
        return [
            self._job.seats[rank]
            for rank in self._replies
            if rank in cycle or not self._ranks[rank].blocking_waits
        ]

    def conclude(self, stacks: Answers, dumps: Answers) -> JobStatus:
        for rank, seat in self._job.seats.items():
            self._ranks[rank].stacks = parse_stacks(stacks[seat]["stacks"]) if seat in stacks else []
            dump = dumps[seat]["dump"] if seat in dumps else {}
            self._ranks[rank].flight_record = dump.get("path")
            if "error" in dump:
                self._errors.append(f"myext: rank {rank} wrote no flight record: {dump['error']}")
        for member, wait in self._on_other_threads:
            wait.blocking = bool(member.stacks) and waits_for_threads(member.stacks[0])
        blocked = self._blocked()
        # A program may poll its calls, or wait in a way that cannot be seen.
        held = blocked or self._wanted
        cycle = find_cycle(blocked)
        roots = find_roots(held)
        if not blocked and not roots:
            roots = sorted(set().union(*map(awaited_by, held.values())))
        status = JobStatus(
            size=max(self._job.size, len(self._ranks)),
            state="deadlock" if cycle else "stuck" if held else "moving" if self._is_moving else "idle",
            stuck_seconds=max((wait.seconds for waits in held.values() for wait in waits), default=None),
            roots=roots,
            cycle=cycle,
            errors=self._errors,
            ranks=[self._ranks[rank] for rank in sorted(self._ranks)],
        )
        if status.state == "idle" and any(reply["errors"] for reply in self._replies.values()):
            status.state = "failed"
        elif status.state == "idle" and any(rank.state == "stopped" for rank in status.ranks):
            status.state = "stopped"
        return status

    def _blocked(self) -> dict[int, list[Wait]]:
        return {rank: waits for rank, member in self._ranks.items() if (waits := member.blocking_waits)}

    @functools.cached_property
    def _is_moving(self) -> bool:
        return any(rank.calls_per_second for rank in self._ranks.values())

    def _add_wait(self, rank: Rank, fields: Reply) -> None:
        if fields["seconds"] < _STANDSTILL:
            return
        wait = Wait(
            call=fields["call"],
            group=fields["group"],
            sequence=fields["sequence"],
            seconds=round(fields["seconds"], 1),
            awaited=sorted(other for other in fields["awaited"] if not self._has_come(other, rank, fields)),
            any_source=fields["any_source"],
            blocking=fields["thread"] == "main",
            in_transit=fields["in_transit"],
        )
        rank.waits.append(wait)
        if fields["thread"] == "other":
            self._on_other_threads.append((rank, wait))
        # A job that moves may well keep a message posted.
        if fields["wanted"] and (wait.sequence or not self._is_moving):
            self._wanted.setdefault(rank.rank, []).append(wait)

    def _has_come(self, other: int, waiter: Rank, wait: Reply) -> bool:
        """A host whose link is full misses a survey and seems late, but may have answered us itself."""
        if not wait["sequence"] or other not in self._replies:
            return False
        own, theirs = self._job.seats.get(waiter.rank), self._job.seats[other]
        if own and own.mailbox.descriptor == theirs.mailbox.descriptor:  # Hosts may share a name.
            return False
        return self._replies[other]["entered"].get(str(wait["group_id"]), 0) >= wait["sequence"]

    def _add_set_ups(self) -> None:
        notices = [notice for notice in map(notice_in, self._job.notices) if notice]
        present = {(notice.identity.group, notice.identity.rank) for notice in notices}
        waits: dict[int, Wait] = {}
        for notice in notices:
            identity, pid = notice.identity, notice.pid or None
            awaited = [rank for rank in notice.awaited if (identity.group, rank) not in present]
            wait = Wait(notice.call, notice.group_name, None, round(notice.seconds, 1), awaited, False, True)
            if identity.job:  # All of the job's other ranks have come, though not all to this host.
                waits = dict.fromkeys(set(range(identity.size)).difference(awaited), wait) | waits
            waits[identity.rank] = wait
            if identity.rank not in self._job.seats:
                state = processes.state_of(pid) if pid else "alive"
                self._ranks[identity.rank] = Rank(identity.rank, identity.host, pid, state)
        for rank, wait in waits.items():
            self._ranks.setdefault(rank, Rank(rank, state="alive")).waits.append(wait)
        for rank in awaited_by(list(waits.values())) - self._ranks.keys():
            self._ranks[rank] = Rank(rank, state="absent")

    def _add_hosts(self) -> None:
        for reply in self._replies.values():
            for host, members in reply["hosts"].items():
                for rank in set(members) - self._ranks.keys():
                    self._ranks[rank] = Rank(rank, host)

    def _add_remote(self, row: Reply) -> None:
        ranks = [self._ranks[rank] for rank in row["ranks"] if self._ranks[rank].state == "unknown"]
        wait = row["wait"]
        awaited = self._awaited_remotely(wait) if wait and ranks else set()
        for rank in ranks:
            rank.state = row["state"]
            if wait:
                others = awaited - {rank.rank} if wait["sequence"] or wait["any_source"] else awaited
                self._add_wait(rank, {**wait, "seconds": row["seconds"], "awaited": others, "wanted": True})

    def _awaited_remotely(self, wait: Reply) -> set[int]:
        """A rank of another host only knows who is late there. The ranks of this one know the rest."""
        group, sequence = wait["group_id"], wait["sequence"]
        if wait["any_source"]:
            return set(self._ranks)
        if not sequence:
            return set(wait["awaited"])
        for reply in self._replies.values():
            for own in reply["waits"]:
                if (own["group_id"], own["sequence"]) == (group, sequence) and own["awaited"]:
                    return set(own["awaited"])
        late = {
            rank
            for rank, reply in self._replies.items()
            if reply["entered"].get(str(group), sequence) < sequence
        }
        return late | set(wait["awaited"])

    def _add_rates(self, before: Answers, now: Answers) -> None:
        caused: Counter[str] = Counter()
        caused_ever: Counter[str] = Counter()
        for rank, seat in self._job.seats.items():
            if seat not in before or seat not in now:
                continue
            first, last = before[seat]["counters"], now[seat]["counters"]
            seconds = max(last["time"] - first["time"], 1e-3)
            # A group that is destroyed takes its counts with it.
            waited = Counter(last["waited_for"]) - Counter(first["waited_for"])
            caused += waited
            caused_ever += Counter(last["waited_for"])
            member = self._ranks[rank]
            member.calls_per_second = max(0, last["calls"] - first["calls"]) / seconds
            member.bytes_per_second = max(0, last["bytes"] - first["bytes"]) / seconds
            member.time_waiting = min(1, waited.total() / seconds)
        total = caused.total() or 1
        for rank, member in self._ranks.items():
            member.waiting_caused = caused[str(rank)] / total
            member.seconds_waited_for = caused_ever[str(rank)]


def _rank_in(seat: Seat, answered: bool) -> Rank:
    rank, host = seat.identity.rank, seat.identity.host
    if seat.pid is None or seat.has_left():
        return Rank(rank, host, state="gone")
    state = processes.state_of(seat.pid)
    return Rank(rank, host, seat.pid or None, state if answered or state == "stopped" else "unresponsive")
