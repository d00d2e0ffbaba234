"""What /proc says of processes."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

_STATES = {"R": "running", "S": "sleeping", "D": "waiting for I/O", "T": "stopped", "t": "stopped"}


def all_pids() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit())


def state_of(pid: int) -> str:
    """Of the main thread."""
    fields = _stat(pid)
    return _STATES.get(fields[0], "alive") if fields else "alive"


def parents() -> dict[int, int]:
    return {pid: int(fields[1]) for pid in all_pids() if (fields := _stat(pid))}


def children(pids: Iterable[int], parent_of: Mapping[int, int]) -> list[int]:
    wanted = set(pids)
    return [pid for pid, parent in parent_of.items() if parent in wanted]


def _stat(pid: int) -> list[str]:
    """The fields after the command's name, which may hold anything."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []
