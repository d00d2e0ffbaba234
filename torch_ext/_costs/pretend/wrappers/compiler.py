"""torch.compile, and the higher-order ops that rely on it.

Compiled code would hide its ops from a dispatch mode, and code compiled now would keep pretend ranks.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._higher_order_ops.cond import CondOp
from torch._ops import HigherOrderOperator, OperatorBase
from torch.export import _trace, exported_program
from torch.nn.attention import flex_attention

from torch_ext._compat import temporary
from torch_ext._compat.dispatch import mode_stack
from torch_ext._compat.modes import PretendingMode, is_capturing, modes_lifted, modes_replaced
from torch_ext._compat.patch import Hooks, Patch
from torch_ext._compat.tensors import has_values
from torch_ext._costs.pretend.fakes import belongs_to_plan
from torch_ext._costs.pretend.snapshot import Snapshot, current_snapshot

_EAGER = eval_frame.DynamoStance("force_eager")
_DENSE = torch._C.DispatchKey.CompositeExplicitAutograd
# Each is one kernel in a real program, whatever Python stands in for it in eager.
_KERNELS = ("flex_attention", "triton_kernel_wrapper", "inductor_compiled_code", "call_torchbind")
_may_compile = ContextVar("may_compile", default=False)


class _EagerStance:
    """Runs compiled functions eagerly in a dry run. torch.compiler.set_stance would on every thread."""

    def __getattr__(self, name: str) -> Any:
        is_eager = current_snapshot() is not None and not _may_compile.get()
        return getattr(_EAGER if is_eager and not torch.compiler.is_exporting() else STANCE.original, name)


@contextmanager
def _compiling_score_mod(snapshot: Snapshot, original: Callable) -> Iterator[Any]:
    """Only dynamo finds the tensors that a score_mod captures, which would otherwise get no gradient."""
    is_allowed = all(mode.is_infra_mode() or mode.ignore_compile_internals() for mode in mode_stack())
    with temporary.variable(_may_compile, is_allowed and torch.is_grad_enabled()), original() as backend:
        yield backend


def _cond(
    snapshot: Snapshot, original: Callable, op: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any
) -> Any:
    """Without dynamo the operands may still be nested, which the op would refuse."""
    if is_capturing():
        return original(op, pred, true_fn, false_fn, operands)
    _require_value(op, pred)
    return (true_fn if pred else false_fn)(*operands)


def _dispatch(snapshot: Snapshot, original: Callable, op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs while_loop and its kin as the plain Python that they stand for, in sight of autograd and modes."""
    if _DENSE not in op.py_kernels or op.name().startswith(_KERNELS) or is_capturing():
        return original(op, key, *args, **kwargs)
    if not any(map(_is_function, args)):
        return op.py_kernels[_DENSE](*args, **kwargs)
    modes = mode_stack()

    def in_modes(function: Callable, *operands: Any) -> Any:
        with modes_replaced(modes):
            result = function(*operands)
        if op.name() == "while_loop" and function is args[0]:
            _require_value(op, result)
        return result

    wrapped = [functools.partial(in_modes, arg) if _is_function(arg) else arg for arg in args]
    with modes_replaced([]):  # These kernels assert that no mode is on.
        return op.py_kernels[_DENSE](*wrapped, **kwargs)


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, OperatorBase)


def _require_value(op: HigherOrderOperator, condition: Any) -> None:
    if belongs_to_plan(condition):
        return  # A plan may know the value, and says where it does not.
    if isinstance(condition, torch.Tensor) and not has_values(condition):
        raise RuntimeError(
            f"myext: what this {op.name()} runs depends on the value of a meta or fake tensor. "
            "Use real tensors, or a condition on shapes"
        )


def _export(snapshot: Snapshot, original: Callable, *args: Any, **kwargs: Any) -> Any:
    with modes_lifted(PretendingMode):  # It runs on fake tensors, so a dry run has nothing to answer.
        return original(*args, **kwargs)


STANCE = Patch(eval_frame, "_stance", _EagerStance())
HOOKS: Hooks = {
    (_trace, "_export"): _export,
    (exported_program, "_decompose_exported_program"): _export,
    (CondOp, "__call__"): _cond,
    (HigherOrderOperator, "dispatch"): _dispatch,
    (flex_attention, "setup_compilation_env"): _compiling_score_mod,
    # It refuses meta tensors, and gradients on the CPU, for want of a fused kernel. None is needed here.
    (flex_attention, "_validate_device"): lambda *_: None,
}
