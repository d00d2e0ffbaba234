"""A dispatch mode that keeps every collective from reaching its backend."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from torch_ext._compat import dispatch
from torch_ext._compat.dispatch import OpOverload, tree_leaves
from torch_ext._compat.functional import FUNCTIONAL_OPS, WAIT_TENSOR, WRAP_TENSOR
from torch_ext._compat.modes import HigherOrderOperator, PretendingMode, is_faking, unset_fake_temporarily
from torch_ext._compat.tensors import has_values, is_wrapper
from torch_ext._graphs.calls.answers import answer
from torch_ext._graphs.calls.bookkeeping import is_bookkeeping
from torch_ext._graphs.calls.call import Call, op_result, read_call
from torch_ext._graphs.calls.callers import frames, object_collective
from torch_ext._graphs.calls.forms import FORM_OF_OP
from torch_ext._graphs.calls.work import LocalReceive, finished_work
from torch_ext._graphs.jit import counted_state, graph
from torch_ext._graphs.jit.callers import is_counting
from torch_ext._graphs.jit.options import COMMUNICATE

# The functional ops have one kernel for all real devices, so the CPU's entry is that one.
_GENERAL_KERNEL = dispatch.CPU_KEYS
_CPU, _META = torch.device("cpu"), torch.device("meta")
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
            with graph.paused():
                return self.on_collective(read_call(func, args), func, args)
        if func in FUNCTIONAL_OPS:
            # Its general kernel allocates the result and calls a c10d op, which the one for meta would skip.
            with graph.paused(), self:
                result = func.redispatch(_GENERAL_KERNEL, *args, **kwargs)
                for output in tree_leaves(result):
                    WAIT_TENSOR.redispatch(_GENERAL_KERNEL, output)
            return result
        if func.name() == WRAP_TENSOR:
            return func.redispatch(_GENERAL_KERNEL, *args)  # A meta result gets its `wait` method too.
        if func.namespace not in ("aten", "prim", "prims", "profiler") and not types:
            # A custom op may call collectives, and a mode is off inside its own handler.
            with self:
                return func.redispatch(dispatch.keys_below_modes(func, (args, kwargs)), *args, **kwargs)
        if graph.current() is not None and _is_traced_by_its_parts(func):
            with dispatch.tracer_key_included():
                return func(*args, **kwargs)
        return func(*_with_numbers_rewrapped(func, args), **kwargs)

    def on_collective(self, call: Call, op: OpOverload, args: Sequence[Any]) -> Any:
        return op_result(op, args, answered(call, call.group.size(), call.group.rank()))


def answered(call: Call, size: int, rank: int) -> dist.Work:
    counted_state.before_answer()
    with torch.no_grad():
        answer(call, size, rank)
    if call.form.name == "recv_any_source":
        return LocalReceive(call.outputs, source=(rank - 1) % size)
    return finished_work(call.outputs)


def on_cpu(kwargs: dict[str, Any]) -> dict[str, Any]:
    return kwargs | {"device": _CPU} if "device" in kwargs else kwargs


def needs_values(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether torch is working out ranks or sizes for a meta or fake model, in tensors that it will read."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    dtypes = [kwargs["dtype"]] if kwargs.get("dtype") else [tensor.dtype for tensor in tensors]
    is_integral = not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    if not is_integral or not all(map(has_values, tensors)):
        return False
    return is_bookkeeping(frames(), names_device="device" in kwargs) or object_collective() is not None


def _is_traced_by_its_parts(op: OpOverload) -> bool:
    """The tracer skips these ops and records those that they call, which a mode would hide from it."""
    return dispatch.short_name(op).startswith("conv") or dispatch.short_name(op).endswith("_cell")


def _with_numbers_rewrapped(op: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
    """A mode gets TorchScript's tensors of sizes as Python numbers, which only arithmetic takes back."""
    if not any(type(arg) in _DTYPE_OF_NUMBER for arg in args) or dispatch.takes_numbers_as_tensors(op):
        return args
    return [
        torch.tensor(arg, dtype=_DTYPE_OF_NUMBER[type(arg)], device="cpu")
        if type(arg) in _DTYPE_OF_NUMBER and isinstance(formal.type, torch.TensorType)
        else arg
        for formal, arg in zip(dispatch.schema_of(op).arguments, args, strict=False)
    ]


def active_mode() -> LocalAnswers | None:
    stack = dispatch.mode_stack()
    return next((mode for mode in reversed(stack) if isinstance(mode, LocalAnswers)), None)


def is_answering_locally() -> bool:
    stack = dispatch.mode_stack()
    return any(isinstance(mode, LocalAnswers) and not mode.communicate for mode in stack)


def must_not_communicate() -> bool:
    """Whether a counter is tracing, and nothing yet keeps its collectives from the backend."""
    return is_counting() and not COMMUNICATE.get() and not is_answering_locally()


@contextmanager
def _other_modes_lifted() -> Iterator[None]:
    lifted = []
    while (top := dispatch.current_mode()) and not isinstance(top, LocalAnswers):
        lifted.append(dispatch.pop_mode())
    try:
        yield
    finally:
        for mode in reversed(lifted):
            dispatch.push_mode(mode)


@contextmanager
def answering_locally(mode: LocalAnswers | None = None) -> Iterator[None]:
    """Enters `mode` beneath the user's own modes, so that a FlopCounterMode sees every op in either order."""
    mode = mode or LocalAnswers()
    with _other_modes_lifted():
        mode.__enter__()
    try:
        yield
    finally:
        with _other_modes_lifted():
            mode.__exit__(None, None, None)
