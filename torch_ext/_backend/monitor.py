"""Puts a new group under the monitor, which warns of stalls, answers `status` and writes flight records."""

import contextlib
import functools
import json
import math
import os
import secrets
import shutil
import time
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist

from torch_ext import __version__
from torch_ext._backend.bootstrap.channel import GroupSpec
from torch_ext._backend.build import loader
from torch_ext._backend.lookup import find_backend
from torch_ext._backend.segment import Identity

if TYPE_CHECKING:
    from torch_ext._C import Backend

_MOST_RECORDS = 1 << 32
_LONGEST_HOST_NAME = 255
_KEPT_FOR = timedelta(days=30)
_token_of_world = ""


@dataclass(frozen=True)
class MonitorSettings:
    """Each rank may have its own."""

    stall_warning: float
    flight_records: int
    dump_prefix: str
    dynamic_dump_path: bool

    @classmethod
    def from_environment(cls) -> "MonitorSettings":
        _, prefix = _first_set("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
        _, dynamic = _first_set("TORCH_FR_DUMP_DYNAMIC_FILE_NAME")
        return cls(
            stall_warning=_stall_warning(),
            flight_records=_flight_records(),
            dump_prefix=prefix,
            dynamic_dump_path=dynamic.strip().lower() in ("1", "y", "yes", "t", "true"),
        )


def new_token() -> str:
    return secrets.token_hex(8)


def identity_in(spec: GroupSpec, token: str, host: str, is_own_job: bool) -> Identity:
    """`token` is a `new_token` that all members have."""
    return Identity(
        version=__version__,
        process=_token_of_process(os.getpid()),
        group=token,
        job=token if is_own_job else "",
        rank=spec.global_ranks[spec.rank],
        size=len(spec.global_ranks),
        host=host[:_LONGEST_HOST_NAME],
    )


def watch(backend: "Backend", spec: GroupSpec, token: str, host: str) -> None:
    settings = MonitorSettings.from_environment()
    identity = identity_in(spec, token, host, spec.merged)
    prefix = settings.dump_prefix or _folder_of_job(spec, token) / "rank_"
    loader.load().watch(
        backend,
        id=int(token[:8], 16),
        job=identity.job,
        identity=json.dumps(asdict(identity)),
        stall_warning=settings.stall_warning,
        flight_records=settings.flight_records,
        dump_path=os.fsencode(f"{prefix}{identity.rank}"),
        dynamic_dump_path=settings.dynamic_dump_path,
    )


def _folder_of_job(spec: GroupSpec, token: str) -> Path:
    """Alike in all groups of a job, on all its ranks. It is made when a record is written."""
    global _token_of_world
    folders = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch", "myext")
    if spec.merged:
        return folders / token
    if spec.name == "default":
        _token_of_world = token
        if spec.rank == 0:
            _remove_old_records(folders)
    elif dist.is_initialized() and not find_backend(dist.group.WORLD):
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        key = f"myext/job/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
        _token_of_world = store.compare_set(key, "", token).decode()
    return folders / (_token_of_world or token)


def _remove_old_records(folders: Path) -> None:
    with contextlib.suppress(OSError):  # Another job may be doing the same.
        for folder in folders.glob("[0-9a-f]" * len(new_token())):
            if time.time() - folder.stat().st_mtime > _KEPT_FOR.total_seconds():
                shutil.rmtree(folder)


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
