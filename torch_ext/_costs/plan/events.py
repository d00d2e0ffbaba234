"""What a pretend rank logs: its calls, its waits, and the compute between them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch_ext._costs.plan.values import Lazy
from torch_ext._costs.pretend.collective import Collective
from torch_ext._graphs.calls.flows import Counts, Flow
from torch_ext._text import spell_briefly


@dataclass(eq=False)
class Group:
    """Ranks share a group if torch gave it the same name and members on each, as in a real job."""

    name: str
    members: tuple[int, ...]
    label: str
    meetings: list["Meeting"] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return f"group {self.label!r} ({spell_briefly(self.members)})"


@dataclass(eq=False)
class Meeting:
    """The members' calls that have the same position in their group's order, by rank."""

    calls: dict[int, "Posted"] = field(default_factory=dict)
    sums: dict[int, Lazy] = field(default_factory=dict)


@dataclass(frozen=True)
class Signature:
    text: str
    common: object
    """What all members of a collective, or both ends of a message, must agree on."""
    gives: Counts | None = None
    takes: Counts | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class Posted:
    """A call that a rank has started. All ranks here are global."""

    rank: int
    index: int
    """This rank's index in the group."""
    number: int
    """Among all the calls of this rank."""
    group: Group
    kind: str
    signature: Signature
    line: str
    stream: int
    peer: int | None = None
    """Of a message. None in a recv from any source, until its sender is chosen."""
    tag: int = 0
    flow: Flow | None = None
    reduce_op: str = "SUM"
    values: Sequence[Lazy | None] = ()
    meeting: Meeting | None = None
    partner: "Posted | None" = None
    cost: Collective | None = None
    """Only in the measured step."""
    phase: str = "forward"
    is_waited_for: bool = False

    @property
    def is_message(self) -> bool:
        return self.kind in ("send", "recv")

    @property
    def ends(self) -> tuple[int, int] | None:
        """The sender and the receiver of a message."""
        if self.peer is None:
            return None
        return (self.rank, self.peer) if self.kind == "send" else (self.peer, self.rank)


@dataclass(eq=False)
class Wait:
    call: Posted
    stream: int


@dataclass(eq=False)
class Compute:
    """Consecutive ops of one module."""

    stream: int
    phase: str
    module: str | None = None
    flops: int = 0
    recomputed_flops: int = 0
    moved_bytes: int = 0
    """Read and written by the ops that have no FLOPs."""
    memory: dict[str, int] | None = None
    """At its fullest, if it allocates."""


@dataclass(eq=False)
class Mark:
    """An event recorded on a stream."""

    stream: int


@dataclass(eq=False)
class WaitForMark:
    mark: Mark
    stream: int


Event = Posted | Wait | Compute | Mark | WaitForMark
