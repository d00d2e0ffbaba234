"""While a rank waits for the others to come to a set-up, it tells `status` and warns of the stall.

The monitor does both once there is a group. A set-up that takes no time never gets here.
"""

import contextlib
import os
import socket
import sys

import torch.distributed as dist

from torch_ext._backend import monitor
from torch_ext._backend.bootstrap.channel import GroupSpec
from torch_ext._backend.segment import Notice, open_notice, post_notice
from torch_ext._text import printable, spell

_BACK_OFF = 3


class ArrivalWatch(contextlib.ExitStack):
    """Leaving the context ends the wait. No trouble of its own fails a set-up."""

    def __init__(self, spec: GroupSpec) -> None:
        super().__init__()
        self._spec = spec
        # torchrun keeps its store when it restarts a job, whose killed ranks have not signed off.
        self._key = f"present/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
        self._token = ""
        self._present: set[int] = set()
        self._descriptor: int | None = None
        self._warned_at = 0.0

    def report(self, late: list[int], seconds: float) -> None:
        """`late` are the ranks that rank 0 lacks, or that rank alone if it has not come."""
        spec = self._spec
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            if 0 not in self._present:
                self._read_register()
            if 0 not in self._present:
                late = [rank for rank in range(len(spec.global_ranks)) if rank not in self._present]
            awaited = [spec.global_ranks[rank] for rank in late]
            if spec.rank == min(self._present):
                self._warn_if_due(awaited, seconds)
            if self._descriptor is None:
                self._descriptor = open_notice()
                self.callback(os.close, self._descriptor)
            host = os.environ.get("MYEXT_HOST_ID", "").strip() or socket.gethostname()
            # The ranks of an earlier default group may have other numbers.
            identity = monitor.identity_in(spec, self._token, host, spec.merged or spec.name == "default")
            post_notice(self._descriptor, Notice(identity, self._call(), spec.name, awaited, seconds))

    def _read_register(self) -> None:
        """Only rank 0 knows who has come, so without it the ranks sign in at the store."""
        if not self._token:
            self._sign(monitor.new_token())
            self.callback(self._sign_off)
        entries = [entry.split(":") for entry in self._spec.store.get(self._key).decode().split()]
        self._token = entries[0][1]  # Tells `status` which ranks belong together.
        self._present = {int(signer) for signer, token in dict(entries).items() if token}

    def _sign_off(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._sign("")

    def _sign(self, token: str) -> None:
        self._spec.store.append(self._key, f"{self._spec.rank}:{token} ")  # type: ignore[attr-defined]

    def _call(self) -> str:
        if self._spec.name != "default":
            return "new_group"
        return "shrink" if dist.is_initialized() else "init_process_group"

    def _warn_if_due(self, awaited: list[int], seconds: float) -> None:
        due = _BACK_OFF * self._warned_at or monitor.MonitorSettings.from_environment().stall_warning
        if not awaited or not 0 < due <= seconds:
            return
        self._warned_at = due
        while _BACK_OFF * self._warned_at <= seconds:
            self._warned_at *= _BACK_OFF
        line = (
            f'myext: {self._call()} (group "{self._spec.name}") has waited {seconds:.{int(seconds < 10)}f} s '
            f"for {spell(awaited)}. To see why: python -m torch_ext status {os.getpid()}"
        )
        print(printable(line), file=sys.stderr, flush=True)
