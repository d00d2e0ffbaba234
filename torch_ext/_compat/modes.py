"""Dispatch modes: our base class, and torch's own for fake tensors and for capture."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import _pop_mode, _push_mode

from torch_ext._compat.dispatch import TorchDispatchMode, mode_stack
from torch_ext._compat.tensors import plain_tensors

__all__ = ["HigherOrderOperator", "unset_fake_temporarily"]


class Mode(TorchDispatchMode):
    """A mode that touches only its own thread.

    torch's also sets flags for the whole process, which stay set if two threads leave their modes in the
    order of entry, and then keep every compiled function from running.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or else dynamo marks each function that it meets as never to be compiled.

    def __enter__(self) -> Any:
        _push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _pop_mode()


class PretendingMode(Mode):
    """It answers collectives, so a tracer that is to record them must lift it."""


class EagerMode(Mode):
    """For code that never compiles. torch's guard against dynamo costs as much as a small op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def fake_mode_of(tensors: list[torch.Tensor]) -> AbstractContextManager:
    """The mode that made fake `tensors`, unless one is on. Outside it, new tensors would be real."""
    fakes = (plain for tensor in tensors for plain in plain_tensors(tensor) if isinstance(plain, FakeTensor))
    fake = None if is_faking() else next(fakes, None)
    return nullcontext() if fake is None else fake.fake_mode


def is_capturing() -> bool:
    """Whether torch.export or make_fx is building a graph."""
    proxy = torch._C._TorchDispatchModeKey.PROXY
    return torch.compiler.is_exporting() or torch._C._get_dispatch_mode(proxy) is not None


def swap_modes(new: list[Any]) -> list[Any]:
    """Returns the old stack. Both are outermost first."""
    old = [_pop_mode() for _ in mode_stack()][::-1]
    for mode in new:
        _push_mode(mode)
    return old


@contextmanager
def modes_replaced(modes: list[Any]) -> Iterator[None]:
    previous = swap_modes(modes)
    try:
        yield
    finally:
        swap_modes(previous)


@contextmanager
def modes_lifted(kind: type) -> Iterator[list[Any]]:
    """Takes the modes of this class off the stack, and yields them, outermost first."""
    lifted = [mode for mode in mode_stack() if isinstance(mode, kind)]
    with modes_replaced([mode for mode in mode_stack() if mode not in lifted]) if lifted else nullcontext():
        yield lifted
