"""The Work that traced code gets, which records the point where the code waits."""

import threading
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import Value

from torch_ext._compat.dispatch import tracer_paused
from torch_ext._graphs.calls.work import PythonWork
from torch_ext._graphs.jit import graph
from torch_ext._graphs.jit.callers import is_counting


class _Pending(threading.local):
    """C++ does not keep the Python half of a Work alive, so each is held until it is waited for."""

    def __init__(self) -> None:
        self.works: list[TracedWork] = []


_pending = _Pending()


class TracedWork(PythonWork):
    """Stands for `work`, or for a finished one if that is None. Waiting records a wait for `handles`."""

    def __init__(
        self,
        work: dist.Work | None,
        outputs: list[Tensor],
        handles: Sequence[Value] = (),
        *,
        waits_early: bool = False,
    ) -> None:
        super().__init__(outputs)
        self._work, self._handles = work, handles
        self._graph = graph.current()
        self._waited = False
        self._function = graph.open_function() if self._graph else None
        # Until the traced code waits, the replay does so at once: it must not return what is still in flight.
        self._early_waits = (
            [graph.record_node("wait", handle, 0) for handle in handles] if waits_early else []
        )
        _pending.works = [*(other for other in _pending.works if other._graph is self._graph), self]

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        # A second wait for one of gloo's sends or receives would wait for a second message.
        if self._waited:
            return True
        with tracer_paused():
            succeeded = self._work is None or self._work.wait(timeout)
        if self._graph is not None and self._graph is graph.current():
            self._require_same_side()
            for node in self._early_waits:
                node.destroy()
            for handle in self._handles:
                graph.record("wait", handle, timeout // timedelta(milliseconds=1))
        self._waited, self._graph = True, None
        _pending.works = [other for other in _pending.works if other is not self]
        return succeeded

    def _require_same_side(self) -> None:
        if self.outputs and self._function != graph.open_function() and not is_counting():
            raise RuntimeError(
                "myext: cannot trace a call that is started on one side of an autograd.Function and waited "
                "for on the other, since a replay would not wait. Call wait() on the same side"
            )

    def is_completed(self) -> bool:
        # The caller goes on to use the result, so the replay must wait here.
        return (self._waited or self._work is None or self._work.is_completed()) and self.wait()

    def is_success(self) -> bool:
        return self._work is None or self._work.is_success()

    def exception(self) -> Any:
        return None if self._work is None else self._work.exception()

    def source_rank(self) -> int:
        assert self._work is not None
        if self._handles:
            warnings.warn(
                "myext: the rank that a recv from any source returns is a Python number, "
                "so the trace keeps it as a constant",
                torch.jit.TracerWarning,
                stacklevel=2,
            )
        return self._work._source_rank()
