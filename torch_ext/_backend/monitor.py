"""Puts a new group under the monitor, which warns of stalls, answers `status` and writes flight records."""

import functools
import json
import math
import os
import secrets
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from torch_ext import __version__
from torch_ext._backend.bootstrap.channel import GroupSpec
from torch_ext._backend.build import loader
from torch_ext._backend.segment import Identity

if TYPE_CHECKING:
    from torch_ext._C import Backend

_MOST_RECORDS = 1 << 32
_LONGEST_HOST_NAME = 255


@dataclass(frozen=True)
class MonitorSettings:
    """Each rank may have its own."""

    stall_warning: float
    flight_records: int
    dump_prefix: str
    dynamic_dump_path: bool

    @classmethod
    def from_environment(cls) -> "MonitorSettings":
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        _, prefix = _first_set("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
        _, dynamic = _first_set("TORCH_FR_DUMP_DYNAMIC_FILE_NAME")
        return cls(
            stall_warning=_stall_warning(),
            flight_records=_flight_records(),
            dump_prefix=prefix or f"{cache}/torch/comm_lib_trace_rank_",
            dynamic_dump_path=dynamic.strip().lower() in ("1", "y", "yes", "t", "true"),
        )


def new_token() -> str:
    return secrets.token_hex(8)


def watch(backend: "Backend", spec: GroupSpec, token: str, host: str, merged: bool) -> None:
    """`token` is a `new_token` that all members have. A merged group does not use the job's global ranks."""
    settings = MonitorSettings.from_environment()
    identity = Identity(
        version=__version__,
        process=_token_of_process(os.getpid()),
        group=token,
        job=token if merged else "",
        rank=spec.global_ranks[spec.rank],
        size=len(spec.global_ranks),
        host=host[:_LONGEST_HOST_NAME],
    )
    loader.load().watch(
        backend,
        id=int(token[:8], 16),
        job=identity.job,
        identity=json.dumps(asdict(identity)),
        stall_warning=settings.stall_warning,
        flight_records=settings.flight_records,
        dump_path=os.fsencode(f"{settings.dump_prefix}{identity.rank}"),
        dynamic_dump_path=settings.dynamic_dump_path,
    )


@functools.cache
def _token_of_process(pid: int) -> str:
    return new_token()


def _first_set(*variables: str) -> tuple[str, str]:
    """A variable and its value. torch still reads its older names."""
    return next(
        ((name, os.environ[name]) for name in variables if os.environ.get(name, "").strip()), ("", "")
    )


def _stall_warning() -> float:
    variable, typed = _first_set("MYEXT_STALL_WARNING")
    try:
        seconds = float(typed or 60)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"{variable}={typed!r} is not a number of seconds, or 0 for no warnings")
    return seconds


def _flight_records() -> int:
    variable, typed = _first_set("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    try:
        return min(max(int(typed or 2000), 0), _MOST_RECORDS)
    except ValueError:
        raise ValueError(f"{variable}={typed!r} is not a whole number") from None
