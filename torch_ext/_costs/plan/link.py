"""A rank's end of its connection to the job."""

import io
import os
import pickle
import sys
import threading
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from torch_ext._compat.dispatch import outside_all_modes
from torch_ext._costs.plan import wire
from torch_ext._costs.plan.events import Event, Posted, Wait
from torch_ext._costs.plan.memory import Peak
from torch_ext._costs.plan.processes import flush_output
from torch_ext._costs.plan.source_lines import current_line
from torch_ext._costs.plan.values import Lazy, Output
from torch_ext._costs.pretend.collective import Collective


@dataclass(kw_only=True)
class Outcome:
    """What a rank reports at its end."""

    log: list[Event]
    """All its calls and waits, and the compute of the measured step."""
    costs: list[tuple[Posted, Collective, str]]
    """The measured calls, each with its phase."""
    unfinished: list[Posted]
    """Calls that the script had not yet waited for when the plan ended it."""
    peak: Peak
    step: int | None
    unsupported_ops: dict[str, int]
    guessed_at: list[str]
    left_alone: list[str]
    notes: list[str]


class _Traceback(Exception):
    def __str__(self) -> str:
        return f"\n{self.args[0]}"


class Failure:
    """An exception on its way to the caller, which may not know its class."""

    def __init__(self, error: BaseException, note: str) -> None:
        self._note, self._summary = note, f"{type(error).__name__}: {error}"
        self._traceback = "".join(traceback.format_exception(error))
        try:
            self._pickle = pickle.dumps(error)
        except Exception:
            self._pickle = b""

    def error(self) -> BaseException:
        try:
            error = pickle.loads(self._pickle)
        except Exception:
            error = RuntimeError(self._summary)
        error.__notes__ = [*getattr(error, "__notes__", ()), self._note]
        error.__cause__ = _Traceback(self._traceback)
        return error


def redirected_streams() -> list[str]:
    """Those that no other process can write to, as in a notebook."""
    return [name for name in ("stdout", "stderr") if getattr(sys, name) is not getattr(sys, f"__{name}__")]


class Link:
    def __init__(self, connection: Connection, callers_streams: list[str]) -> None:
        self.log: list[Event] = []
        self.is_planned, _ = pickle.loads(connection.recv_bytes())
        self._connection, self._encoder, self._sent = connection, wire.Encoder(), 0
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=connection.close)
        for name in callers_streams:
            setattr(sys, name, _CallersStream(self, name))

    @property
    def is_open(self) -> bool:
        """It is not in a process that the rank has forked."""
        return not self._connection.closed

    def tell(self, kind: str, subject: Any = None) -> None:
        if not self.is_open:
            raise RuntimeError(f"myext: the code at {current_line()} needs other ranks, but runs in a worker")
        with self._lock:
            events, self._sent = self.log[self._sent :], len(self.log)
            events = [each for each in events if isinstance(each, Posted | Wait)]
            data = self._encoder.dumps(wire.Request(kind, subject, events, current_line()))
            self._connection.send_bytes(data)

    def ask(self, kind: str, subject: Any = None) -> Any:
        """Never returns if the job ends first."""
        flush_output()
        with self._lock, outside_all_modes():
            try:
                self.tell(kind, subject)
                self.is_planned, answer = pickle.loads(self._connection.recv_bytes())
            except (EOFError, OSError):
                os._exit(0)
        return answer

    def resolve(self, output: Output) -> Lazy:
        values = self.ask("read", [output])
        return Lazy(value=values and values[0])


class _CallersStream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, link: Link, name: str) -> None:
        self._link, self._name = link, name

    def write(self, text: str) -> int:
        if self._link.is_open:
            self._link.ask("write", (self._name, text))
        else:
            getattr(sys, f"__{self._name}__").write(text)
        return len(text)

    def fileno(self) -> int:
        return getattr(sys, f"__{self._name}__").fileno()
