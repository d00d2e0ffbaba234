"""What captured code gets in place of a Work, its Future, and the rank that a message came from."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_ext._graphs.calls.work import PythonWork


class UnknownRank:
    """The sender of a receive from any source. A number would stay in the graph as a constant."""

    def _refuse(self, *other: object) -> NoReturn:
        raise RuntimeError(
            "myext: cannot capture the rank that a recv from any source returns, since it differs between "
            "runs. Name the source, or send the rank in the tensor"
        )

    __bool__ = __index__ = __int__ = __float__ = __hash__ = __eq__ = __ne__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __mod__ = __floordiv__ = _refuse


class CapturedWork(PythonWork):
    """`record_wait` puts the wait into the graph, given its timeout in milliseconds."""

    def __init__(self, kind: str, outputs: list[Tensor], record_wait: Callable[[int], None] | None) -> None:
        super().__init__(outputs)
        self.kind, self._record_wait = kind, record_wait

    @property
    def is_pending(self) -> bool:
        return self._record_wait is not None

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        record_wait, self._record_wait = self._record_wait, None
        if record_wait:
            record_wait(timeout // timedelta(milliseconds=1))
        return True

    def get_future(self) -> "CapturedFuture":
        return CapturedFuture(self.result)

    def source_rank(self) -> Any:
        return UnknownRank()


class CapturedFuture(torch.futures.Future):
    """It waits where its value is first needed, which for a callback is at once."""

    def __init__(self, get_value: Callable[[], Any]) -> None:
        super().__init__()
        self._get_value = get_value

    def wait(self) -> Any:
        return self._get_value()

    value = wait

    def done(self) -> bool:
        self.wait()
        return True

    def then(self, callback: Callable[[Any], Any]) -> "CapturedFuture":
        self.wait()
        result = callback(self)
        return CapturedFuture(lambda: result)

    def add_done_callback(self, callback: Callable[[Any], Any]) -> None:
        self.then(callback)
