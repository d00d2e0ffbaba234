"""A group's shared memory, opened through /proc. csrc/control/mailbox.h describes the same bytes.

A rank that waits in a set-up has no segment yet, and posts a `Notice` in a file of the same name.

Never open either inside a rank: closing a descriptor of a segment drops the lock that shows it to be alive.
"""

import contextlib
import fcntl
import json
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from torch_ext import __version__

LINK = "/memfd:myext (deleted)"
SUBJECTS = ("counters", "waits", "stacks", "dump")

_MAGIC = b"myextseg"
_NOTICE_MAGIC = b"myextwait"
_FORMAT = 1
_HEADER = struct.Struct("=8sIIQQ")
_MAILBOX = struct.Struct("=4xIII")
_ANSWER_OFFSET = 4096
_MOST_RANKS = 256
_FLOCK = struct.Struct("hhqqi4x")
_DAMAGED = "the segment is damaged, or not myext's"


class Unreadable(Exception):
    """Says why a segment cannot be read."""


@dataclass(frozen=True)
class Identity:
    """What a rank says of itself, once, in each of its groups."""

    version: str
    process: str
    """Unlike a pid, it is the same from every PID namespace."""
    group: str
    job: str
    """Empty unless the group numbers its ranks in a way of its own, as a merged one does."""
    rank: int
    size: int
    host: str


@dataclass(frozen=True)
class Mailbox:
    descriptor: int
    offset: int
    size: int

    def ask(self, subjects: Iterable[str]) -> None:
        for subject in subjects:
            os.pwrite(self.descriptor, b"\1", self.offset + SUBJECTS.index(subject))

    def version(self) -> int:
        """Changes with each answer."""
        return self._head()[1]

    def answer(self) -> dict[str, Any] | None:
        """The latest, by subject; None while it is being written."""
        _, version, length = self._head()
        text = os.pread(self.descriptor, min(length, self.size), self.offset + _ANSWER_OFFSET)
        if version % 2 or version != self.version():
            return None
        return json.loads(text.decode(errors="replace"))

    def identity(self) -> Identity | None:
        """None until the rank's group is set up."""
        if not (length := min(self._head()[0], _ANSWER_OFFSET)):
            return None
        try:
            fields = json.loads(os.pread(self.descriptor, length, self.offset + _MAILBOX.size))
            if fields["version"] == __version__:
                return Identity(**fields)
        except (ValueError, TypeError, KeyError):
            raise Unreadable(_DAMAGED) from None
        raise Unreadable(_other_version(f"myext {fields['version']}"))

    def _head(self) -> tuple[int, int, int]:
        return _MAILBOX.unpack(os.pread(self.descriptor, _MAILBOX.size, self.offset))


@dataclass(frozen=True)
class Seat:
    """One local rank of one group."""

    identity: Identity
    mailbox: Mailbox
    local_rank: int
    pid: int | None
    """None if it had left the group when it was found, and 0 outside our PID namespace."""

    def has_left(self) -> bool:
        return _lock_holder(self.mailbox.descriptor, self.local_rank) is None


@dataclass(frozen=True)
class Notice:
    """A rank waits for others to come to the set-up of a group."""

    identity: Identity
    call: str
    group_name: str
    awaited: list[int]
    seconds: float
    pid: int | None = None
    """The reader fills it in, as a `Seat` has it."""


def open_notice() -> int:
    descriptor = os.memfd_create("myext")
    os.write(descriptor, _NOTICE_MAGIC)
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    return descriptor


def post_notice(descriptor: int, notice: Notice) -> None:
    os.pwrite(descriptor, json.dumps(asdict(notice)).encode(), len(_NOTICE_MAGIC))


def notice_in(descriptor: int) -> Notice | None:
    """None in a segment, once the wait is over, and for the moment in which a notice is written."""
    if not _holds_notice(descriptor) or (pid := _lock_holder(descriptor, 0)) is None:
        return None
    text = os.pread(descriptor, os.fstat(descriptor).st_size, len(_NOTICE_MAGIC))
    try:
        fields, _ = json.JSONDecoder().raw_decode(text.decode())  # The end of a longer one may follow.
        return Notice(**{**fields, "identity": Identity(**fields["identity"]), "pid": pid})
    except (ValueError, TypeError, KeyError):
        return None


def _holds_notice(descriptor: int) -> bool:
    return os.pread(descriptor, len(_NOTICE_MAGIC), 0) == _NOTICE_MAGIC


def links_of(pid: int | str) -> Iterator[str]:
    """The paths to the segments that a process holds."""
    for name in sorted(os.listdir(f"/proc/{pid}/fd"), key=int):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path := f"/proc/{pid}/fd/{name}") == LINK:
                yield path


def open_segment(link: str) -> int:
    """The process may have reused the descriptor by now, and opening a pipe or a device has effects."""
    handle = os.open(link, os.O_PATH)
    try:
        if os.readlink(own_link := f"/proc/self/fd/{handle}") != LINK:
            raise FileNotFoundError(link)
        if os.fstat(handle).st_uid != os.geteuid():
            raise PermissionError(link)
        return os.open(own_link, os.O_RDWR)
    finally:
        os.close(handle)


def seats_in(descriptor: int) -> list[Seat]:
    if _holds_notice(descriptor):
        return []
    header = os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
    magic, format_, ranks, first, size = _HEADER.unpack(header)
    if magic != _MAGIC:
        raise Unreadable(
            f"the shared memory named myext is not a segment of myext {__version__}, "
            "but of an older version or of another program"
        )
    if format_ != _FORMAT:
        raise Unreadable(_other_version("another version of myext"))
    if ranks > _MOST_RANKS or size < _ANSWER_OFFSET or first + ranks * size != os.fstat(descriptor).st_size:
        raise Unreadable(_DAMAGED)
    mailboxes = [Mailbox(descriptor, first + local_rank * size, size) for local_rank in range(ranks)]
    return [
        Seat(identity, mailbox, local_rank, _lock_holder(descriptor, local_rank))
        for local_rank, mailbox in enumerate(mailboxes)
        if (identity := mailbox.identity())
    ]


def _other_version(theirs: str) -> str:
    return f"the job runs {theirs}, and this is version {__version__}. Use the job's own Python."


def _lock_holder(descriptor: int, local_rank: int) -> int | None:
    """A forked child, such as a DataLoader worker, holds the segment too, but never a lock."""
    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, local_rank, 1, 0)
    kind, _, _, _, pid = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, query))
    return None if kind == fcntl.F_UNLCK else pid
