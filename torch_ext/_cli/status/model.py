"""What `status` finds. These classes are the JSON of `--json`, field by field: see docs/formats.md."""

from dataclasses import dataclass, field
from typing import Literal

FORMAT_VERSION = 1


@dataclass
class Wait:
    """A call that stands still."""

    call: str
    group: str
    sequence: int | None
    seconds: float
    awaited: list[int]
    any_source: bool
    """Any one of the awaited ranks would do."""
    blocking: bool
    """The program cannot go on without it."""
    in_transit: bool = False
    """A message that is on the network, where it may well be moving."""


@dataclass(frozen=True)
class Frame:
    file: str
    line: int | None
    function: str


@dataclass
class Rank:
    rank: int
    host: str | None = None
    pid: int | None = None
    state: str = "unknown"
    """A process state of `processes`, or "alive", "unresponsive", "gone", "absent" or "unknown"."""
    waits: list[Wait] = field(default_factory=list)
    stacks: list[list[Frame]] = field(default_factory=list)
    """For each thread, the main one first, from the innermost frame outwards."""
    calls_per_second: float | None = None
    bytes_per_second: float | None = None
    time_waiting: float | None = None
    """The fraction of its time that it waited for later ranks."""
    waiting_caused: float = 0
    """The fraction of all the ranks' waiting that was for this one."""
    seconds_waited_for: float = 0
    """Since the groups were made, summed over the ranks that waited for this one."""
    flight_record: str | None = None

    @property
    def blocking_waits(self) -> list[Wait]:
        return [wait for wait in self.waits if wait.blocking]


@dataclass
class JobStatus:
    size: int
    state: Literal["moving", "idle", "stuck", "deadlock", "stopped", "failed"]
    stuck_seconds: float | None
    roots: list[int]
    """The ranks that others wait for, and that wait for nobody."""
    cycle: list[int]
    """In a deadlock each of these waits for the next, and the last for the first."""
    errors: list[str]
    ranks: list[Rank]
