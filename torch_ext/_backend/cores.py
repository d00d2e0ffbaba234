"""How many cores a host's ranks have, which decides how they wait and how large their chunks are."""

import contextlib
import functools
import os
from collections.abc import Iterable
from pathlib import Path

# Where the quota and its period are: in cgroup v2, then in v1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def usable_cores(affinities: Iterable[Iterable[int]], quota: float) -> int:
    """The cores that a host's ranks can keep busy between them."""
    return max(1, int(min(len({core for cores in affinities for core in cores}), quota)))


@functools.cache
def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """How many cores' worth of time the container allows."""
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # No limit reads "max" in v2, and -1 in v1.
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            if quota > 0:
                return quota / period
    return float(os.cpu_count() or 1)
