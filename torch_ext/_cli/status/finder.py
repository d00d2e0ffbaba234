"""Finds jobs: the ranks that are joined by the groups they share."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch_ext._backend.segment import Notice, Seat, Unreadable, links_of, notice_in, open_segment, seats_in
from torch_ext._cli.status import processes
from torch_ext._text import grouped


class NoJob(Exception):
    """Says why there is nothing to show."""


@dataclass(frozen=True)
class Job:
    seats: dict[int, Seat]
    """By global rank, for the ranks that can be seen from here."""
    size: int
    groups: frozenset[str]
    notices: list[int]
    """The descriptors in which ranks have posted that they wait in a set-up."""
    pids: frozenset[int]


class Finder(contextlib.ExitStack):
    """Leaving the context closes the segments."""

    def __init__(self) -> None:
        if any(links_of("self")):
            raise NoJob("status must run in a process of its own, not inside a rank")
        super().__init__()
        self.problems: dict[int, str] = {}
        """Why the segments of some processes cannot be read."""
        self._segments: dict[int, Sequence[Seat | Notice]] = {}  # By inode.
        self._notices: dict[int, Notice] = {}  # By descriptor.
        self._groups_of: dict[int, set[str]] = {}
        self._refused: set[int] = set()

    def jobs_among(self, pids: Iterable[int]) -> list[Job]:
        """The jobs whose segments these processes hold."""
        pids = list(pids)
        self._visit(pids)
        held = {group for pid in pids for group in self._groups_of[pid]}
        return [job for job in self._join() if job.groups & held]

    def jobs_of(self, pid: int) -> list[Job]:
        """`pid` may be a rank, a child of one, or a launcher."""
        if not os.path.isdir(f"/proc/{pid}"):
            raise NoJob(f"there is no process {pid}")
        parent_of = processes.parents()
        family, generation = [pid], [pid]
        if not self.jobs_among(family) and pid not in self._refused:
            while generation := processes.children(generation, parent_of):
                family += generation
        jobs = self.jobs_among(family)
        if not jobs and self._refused:
            raise NoJob(f"may not look into pid {min(self._refused)}: only a job's own user can")
        if not jobs and not self.problems:
            raise NoJob(f"pid {pid} is in no myext job, and has started none")
        # Ranks of one launcher that count as other hosts, as with MYEXT_HOST_ID, share no segment with these.
        # Nor do those that wait in a set-up.
        partial = [pid for job in jobs if len(job.seats) < job.size for pid in job.pids]
        launchers = {parent_of[pid] for pid in partial if pid in parent_of}
        problems = dict(self.problems)
        self._visit(processes.children(launchers, parent_of))
        self.problems = problems
        return self.jobs_among(family)

    def _visit(self, pids: Iterable[int]) -> None:
        """Reads the segments of these processes, and of all that share one with them."""
        queue = sorted(pids, reverse=True)
        while queue:
            if (pid := queue.pop()) in self._groups_of:
                continue
            groups = self._groups_of.setdefault(pid, set())
            try:
                for link in links_of(pid) if pid != os.getpid() else ():
                    seats = self._read(link)
                    groups.update(seat.identity.group for seat in seats[:1])
                    queue += [seat.pid for seat in seats if seat.pid and seat.pid not in self._groups_of]
            except Unreadable as problem:
                self.problems[pid] = str(problem)
            except PermissionError:
                self._refused.add(pid)
            except (FileNotFoundError, ProcessLookupError):
                pass

    def _read(self, link: str) -> Sequence[Seat | Notice]:
        try:
            if (inode := os.stat(link).st_ino) not in self._segments:
                self.callback(os.close, descriptor := open_segment(link))
                if notice := notice_in(descriptor):
                    self._notices[descriptor] = notice
                self._segments[inode] = [notice] if notice else seats_in(descriptor)
        except FileNotFoundError:  # The group has just been destroyed.
            return []
        return self._segments[inode]

    def _join(self) -> list[Job]:
        seats = [seat for segment in self._segments.values() for seat in segment]
        merged_into: dict[object, object] = {}

        def root(node: object) -> object:
            while (above := merged_into.setdefault(node, node)) != node:
                merged_into[node] = node = merged_into[above]
            return node

        for seat in seats:
            if seat.pid is not None:
                merged_into[root((seat.identity.process, seat.identity.job))] = root(seat.identity.group)
        by_job = grouped((root(seat.identity.group), seat) for seat in seats)
        return [
            self._job_from(members)
            for members in by_job.values()
            if any(member.pid is not None for member in members)
        ]

    def _job_from(self, members: list[Seat | Notice]) -> Job:
        """A rank is asked in the first of its largest groups, which is likely to last the longest."""
        members = sorted(members, key=lambda member: (member.pid is None, -member.identity.size))
        seats = {seat.identity.rank: seat for seat in reversed(members) if isinstance(seat, Seat)}
        groups = frozenset(member.identity.group for member in members)
        return Job(
            seats=dict(sorted(seats.items())),
            size=max(len(seats), *(member.identity.size for member in members)),
            groups=groups,
            notices=[where for where, notice in self._notices.items() if notice.identity.group in groups],
            pids=frozenset(member.pid for member in members if member.pid),
        )
