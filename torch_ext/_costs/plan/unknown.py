"""What a program gets when it asks for the value of a fake tensor."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from torch_ext._costs.plan.places import current_place


class ValueNeeded(RuntimeError):
    def __init__(self, place: str, use: str) -> None:
        super().__init__(
            f"myext: the code at {place} depends on the value of a fake tensor ({use}). A plan knows only "
            "the values of small tensors that come from constants. Keep the others in tensors, and "
            "let no shape or branch depend on them"
        )
        self.place = place


class UnknownNumber:
    """Stands for `loss.item()`. It may be summed, stored and printed, but may decide nothing."""

    def __format__(self, spec: str) -> str:
        return "?"

    def __repr__(self) -> str:
        return "?"

    __hash__ = object.__hash__


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(number: UnknownNumber, other: Any = None) -> Any:
        return function(other, other.new_empty(())) if isinstance(other, Tensor) else number

    return method


def _refusal(use: str) -> Callable[..., NoReturn]:
    def method(*_: Any) -> NoReturn:
        raise ValueNeeded(current_place(), use)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    for _side in ("", "r"):  # The order of the operands makes no difference to the shape.
        setattr(UnknownNumber, f"__{_side}{_name}__", _arithmetic(getattr(operator, _name)))
for _name in ("neg", "pos", "abs", "round"):
    setattr(UnknownNumber, f"__{_name}__", _arithmetic(operator.add))
for _name in ("bool", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(UnknownNumber, f"__{_name}__", _refusal("it tests the result of item() or tolist()"))
for _name in ("int", "index", "float", "complex", "trunc", "floor", "ceil"):
    setattr(UnknownNumber, f"__{_name}__", _refusal("it converts the result of item() or tolist()"))
