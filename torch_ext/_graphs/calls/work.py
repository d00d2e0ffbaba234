"""Works and futures for calls that no backend runs."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class FinishedFuture(torch.futures.Future):
    """Runs its callbacks at once, and tells when it is waited for. The tracer refuses a plain one's wait."""

    def __init__(self, result: Any, on_wait: Callable[[], Any] = lambda: None) -> None:
        super().__init__()
        self.set_result(result)
        self._on_wait = on_wait

    def wait(self) -> Any:
        self._on_wait()
        return self.value()

    def then(self, callback: Callable[[Any], Any]) -> torch.futures.Future:
        # A real callback runs after the call, and holds up nobody by waiting for it.
        return FinishedFuture(callback(FinishedFuture(self.value())), self._on_wait)


def finished_work(tensors: list[Tensor]) -> dist.Work:
    return torch._C._distributed_c10d._create_work_from_future(FinishedFuture(tensors))  # type: ignore[attr-defined]


class PythonWork(dist.Work):
    """Each way to ask for the outcome goes through `wait`, since the caller goes on to use the result."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self.outputs = outputs

    def is_completed(self) -> bool:
        return self.wait()

    is_success = is_completed

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def exception(self) -> Any:
        self.wait()  # It raises instead.

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs

    def get_future(self) -> torch.futures.Future:
        return FinishedFuture(self.result())

    def _source_rank(self) -> int:
        return self.source_rank()  # For dist.recv.


_unwaited: set[dist.Work] = set()


class LocalReceive(PythonWork):
    """A finished receive from any source that was answered locally."""

    def __init__(self, outputs: list[Tensor], source: int) -> None:
        super().__init__(outputs)
        self._source = source
        _unwaited.add(self)  # C++ does not keep the Python half of a Work alive.

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        _unwaited.discard(self)
        return True

    def source_rank(self) -> int:
        return self._source
