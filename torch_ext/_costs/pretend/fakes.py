"""Fake tensors that stand for a program's own, and what an op does to its arguments."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from torch_ext._compat.tensors import tensors_in

__all__ = ["FakeTensor"]

DEVICE_OP = torch.ops.prim.device.default
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)

# FSDP splits each weight into a piece for every rank, and the mode's own way is slow for so many.
_SPLITS = (torch.ops.aten.split.Tensor, torch.ops.aten.split_with_sizes.default, torch.ops.aten.unbind.int)
# Of its first argument.
_READS_ONLY_METADATA = re.compile(
    r"(copy|fill|zero|random|uniform|normal|bernoulli|exponential)_|.*_like|new_.*"
)
_UNINITIALISED = re.compile(r"(new_)?empty.*")
_UNDECLARED_WRITES = ("running_mean", "running_var")
# A gradient scaler asks it whether to skip the step. In the steady state nothing overflows.
_KEEPS_ITS_VALUE = "found_inf"


class Fakes:
    """Runs ops on fake tensors without entering their mode.

    Under an entered FakeTensorMode torch behaves as if it were compiling: DTensor caches nothing, and
    functional collectives wait at once.
    """

    def __init__(self) -> None:
        # Not a subclass, since higher-order ops look up their rules by the exact class.
        mode: Any = FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)
        mode.belongs_to_plan = True
        mode.__deepcopy__ = lambda memo: mode  # A copied tensor belongs to the same mode.
        mode.may_turn_const = lambda tensor: False  # It would outlive a collective that overwrites it.
        # The memo refers weakly to each result, and Module.to refuses to swap such a tensor.
        mode.fake_tensor_converter.set_tensor_memo = lambda *_: None
        self._mode = mode

    def owns(self, tensor: Tensor) -> bool:
        return isinstance(tensor, FakeTensor) and tensor.fake_mode is self._mode

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(op, HigherOrderOperator):
            with self._mode:
                return op(*args, **kwargs)
        if op in _SPLITS and args[0].layout == torch.strided:
            with fake_tensor.in_kernel_invocation_manager(self._mode):
                pieces = op(*args, **kwargs)
            return [self.wrap(piece, args[0].fake_device) for piece in pieces]
        try:
            return self._mode.dispatch(op, (), args, kwargs)
        except fake_tensor.UnsupportedOperatorException:
            raise NotImplementedError(
                f"myext: {op} cannot run on these fake tensors. See torch.library.register_fake"
            ) from None

    def wrap(self, meta: Tensor, device: torch.device) -> Tensor:
        return FakeTensor(self._mode, meta, device)

    def convert(self, tensor: Tensor) -> Tensor:
        return self._mode.from_tensor(tensor)


def belongs_to_plan(tensor: Any) -> bool:
    return isinstance(tensor, FakeTensor) and hasattr(tensor.fake_mode, "belongs_to_plan")


@dataclass(frozen=True)
class Effects:
    """Arguments are given by their place in the schema and by their name."""

    written: tuple[tuple[int, str], ...] = ()
    unread: frozenset[int | str] = frozenset()
    """Tensors whose values make no difference to the result."""
    touches_data: bool = True
    """False for a view, and for an op that only allocates."""
    is_view: bool = False
    is_repeatable: bool = False
    """Whether the arguments and a seed decide the result, and running it again does no harm."""
    is_random: bool = False

    def written_in(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        return [*tensors_in(*(args[at] if at < len(args) else kwargs.get(name) for at, name in self.written))]


@functools.cache
def effects_of(op: OpOverload | HigherOrderOperator) -> Effects:
    if isinstance(op, HigherOrderOperator):
        return Effects()
    arguments = list(enumerate(op._schema.arguments))
    written = tuple(
        (place, each.name)
        for place, each in arguments
        if (each.alias_info and each.alias_info.is_write and each.name != _KEEPS_ITS_VALUE)
        or each.name in _UNDECLARED_WRITES
    )
    unread: set[int | str] = {each.name for _, each in arguments if each.is_out}
    if _READS_ONLY_METADATA.fullmatch(op._opname):
        unread.add(0)
    aliases = op.is_view or torch.Tag.inplace_view in op.tags or op._opname == "_unsafe_view"
    touches_data = not aliases and not _UNINITIALISED.fullmatch(op._opname)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    is_repeatable = touches_data and op.namespace in ("aten", "prims")
    return Effects(written, frozenset(unread), touches_data, op.is_view, is_repeatable, is_random)
