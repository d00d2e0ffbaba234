"""A dispatch mode that keeps every collective from reaching its backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet

from torch_ext._compat.dispatch import (
    OpOverload,
    keys_below_modes,
    mode_stack,
    schema_of,
    short_name,
    tracer_paused,
    tree_leaves,
)
from torch_ext._compat.functional import FUNCTIONAL_OPS, WAIT_TENSOR, WRAP_TENSOR
from torch_ext._compat.modes import (
    HigherOrderOperator,
    PretendingMode,
    is_faking,
    swap_modes,
    unset_fake_temporarily,
)
from torch_ext._compat.tensors import is_wrapper
from torch_ext._graphs.calls.answers import answer
from torch_ext._graphs.calls.bookkeeping import needs_values, on_cpu
from torch_ext._graphs.calls.call import Call, op_result, read_call
from torch_ext._graphs.calls.forms import FORM_OF_OP
from torch_ext._graphs.calls.work import LocalReceive, finished_work

COMMUNICATE = ContextVar("communicate", default=False)
"""Whether counters make real calls, as `trace_options` may ask."""
BEFORE_ANSWER: ContextVar[Callable[[], None]] = ContextVar("before_answer", default=lambda: None)

# The functional ops have one kernel for all real devices, so the CPU's entry is that one.
_GENERAL_KERNEL = DispatchKeySet(DispatchKey.CPU)
_TRACER = torch._C._dispatch_key_parse("Tracer")  # type: ignore[arg-type]
_META = torch.device("meta")
_DTYPE_OF_NUMBER = {bool: torch.bool, int: torch.int64, float: torch.float64}


class LocalAnswers(PretendingMode):
    """Answers each collective as if every peer held this rank's data."""

    communicate = False  # True in a subclass that only watches.

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(map(is_wrapper, types)):
            return NotImplemented  # DTensor and its kin go first, and their collectives come back here.
        if isinstance(func, HigherOrderOperator):
            return func(*args, **kwargs)
        if (is_faking() or kwargs.get("device") == _META) and needs_values(args, kwargs):
            with unset_fake_temporarily():
                return self._run(func, types, args, on_cpu(kwargs))
        return self._run(func, types, args, kwargs)

    def _run(self, func: OpOverload, types: Sequence[type], args: Sequence[Any], kwargs: Any) -> Any:
        if func in FORM_OF_OP:
            with tracer_paused():
                return self.on_collective(read_call(func, args), func, args)
        if func in FUNCTIONAL_OPS:
            # Its general kernel allocates the result and calls a c10d op, which the one for meta would skip.
            with tracer_paused(), self:
                result = func.redispatch(_GENERAL_KERNEL, *args, **kwargs)
                for output in tree_leaves(result):
                    WAIT_TENSOR.redispatch(_GENERAL_KERNEL, output)
            return result
        if func.name() == WRAP_TENSOR:
            return func.redispatch(_GENERAL_KERNEL, *args)  # A meta result gets its `wait` method too.
        if func.namespace not in ("aten", "prim", "prims", "profiler") and not types:
            # A custom op may call collectives, and a mode is off inside its own handler.
            with self:
                return func.redispatch(keys_below_modes(func, (args, kwargs)), *args, **kwargs)
        if torch.jit.is_tracing() and _is_traced_by_its_parts(func):
            with torch._C._SetExcludeDispatchKeyGuard(_TRACER, False):
                return func(*args, **kwargs)
        return func(*_with_numbers_rewrapped(func, args), **kwargs)

    def on_collective(self, call: Call, op: OpOverload, args: Sequence[Any]) -> Any:
        return op_result(op, args, answered(call, call.group.size(), call.group.rank()))


def answered(call: Call, size: int, rank: int) -> dist.Work:
    BEFORE_ANSWER.get()()
    with torch.no_grad():
        answer(call, size, rank)
    if call.form.name == "recv_any_source":
        return LocalReceive(call.outputs, source=(rank - 1) % size)
    return finished_work(call.outputs)


def _is_traced_by_its_parts(op: OpOverload) -> bool:
    """The tracer skips these ops and records those that they call, which a mode would hide from it."""
    return short_name(op).startswith("conv") or short_name(op).endswith("_cell")


def _with_numbers_rewrapped(op: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
    """A mode gets TorchScript's tensors of sizes as Python numbers, which only arithmetic takes back."""
    has_numbers = any(type(arg) in _DTYPE_OF_NUMBER for arg in args)
    if not has_numbers or torch._C._should_allow_numbers_as_tensors(short_name(op)):
        return args
    return [
        torch.tensor(arg, dtype=_DTYPE_OF_NUMBER[type(arg)], device="cpu")
        if type(arg) in _DTYPE_OF_NUMBER and isinstance(formal.type, torch.TensorType)
        else arg
        for formal, arg in zip(schema_of(op).arguments, args, strict=False)
    ]


def active_mode() -> LocalAnswers | None:
    return next((mode for mode in reversed(mode_stack()) if isinstance(mode, LocalAnswers)), None)


def is_answering_locally() -> bool:
    return any(isinstance(mode, LocalAnswers) and not mode.communicate for mode in mode_stack())


@contextmanager
def answering_locally(mode: LocalAnswers | None = None) -> Iterator[None]:
    """Enters `mode` beneath the user's own modes, so that a FlopCounterMode sees every op in either order."""
    mode, outer, stack = mode or LocalAnswers(), active_mode(), mode_stack()
    stack.insert(stack.index(outer) + 1 if outer else 0, mode)
    swap_modes(stack)
    try:
        yield
    finally:
        swap_modes([each for each in mode_stack() if each is not mode])
