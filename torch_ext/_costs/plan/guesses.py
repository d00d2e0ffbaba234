"""What a program gets when it reads a value that the plan does not know, such as its loss.

The guess is 1, and comparisons follow from that: a loss is finite, and is neither huge nor zero.
"""

import dis
import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from torch_ext._costs.plan.source_lines import current_line


class ValueNeeded(RuntimeError):
    def __init__(self, line: str, use: str) -> None:
        super().__init__(
            f"myext: the code at {line} depends on the value of a fake tensor ({use}). A plan has no values "
            "for weights or torch.randn, nor for what is computed from them. Let no shape depend on those"
        )
        self.line, self.use = line, use

    def __reduce__(self) -> tuple:
        return ValueNeeded, (self.line, self.use)


class Guess(float):
    """Stands for `loss.item()`. Even a count is a float, since Python would take an int as a size unasked."""

    is_integral = False

    @classmethod
    def of(cls, value: float, is_integral: bool) -> "Guess":
        guess = cls(value)
        guess.is_integral = is_integral
        return guess

    def plain(self) -> float:
        return math.trunc(self.real) if self.is_integral else self.real

    def __repr__(self) -> str:
        return repr(self.plain())

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return Guess.of, (self.real, self.is_integral)

    def __index__(self) -> NoReturn:
        raise ValueNeeded(current_line(), "it takes the result of item() or tolist() as an int")

    def __int__(self) -> int:
        return math.trunc(self.real) if is_formatting(sys._getframe(1)) else self.__index__()


def is_formatting(frame: Any) -> bool:
    """Whether the frame wants an int for "%d". One from `int()` could not be told from a true one."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("BINARY_OP", "BINARY_MODULO")


def _arithmetic(name: str) -> Callable[..., Any]:
    def method(guess: Guess, *others: Any) -> Any:
        try:
            result = getattr(float, name)(guess, *others)
        except ZeroDivisionError:
            result = 1.0
        if not isinstance(result, float | int):
            return result
        operands = (getattr(each, "is_integral", isinstance(each, int)) for each in (guess, *others))
        return Guess.of(result, isinstance(result, int) or ("truediv" not in name and all(operands)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    for _side in ("", "r"):
        setattr(Guess, f"__{_side}{_name}__", _arithmetic(f"__{_side}{_name}__"))
for _name in ("neg", "pos", "abs", "round", "floor", "ceil", "trunc"):
    setattr(Guess, f"__{_name}__", _arithmetic(f"__{_name}__"))


def as_guesses(numbers: Any) -> Any:
    if isinstance(numbers, list):
        return list(map(as_guesses, numbers))
    return Guess.of(numbers, isinstance(numbers, int)) if type(numbers) in (int, float) else numbers


@functools.cache
def guessed_counts() -> type:
    import numpy as np

    class GuessedCounts(np.ndarray):
        """Integers for NumPy, which become guesses again as they leave it."""

        def tolist(self) -> Any:
            return as_guesses(super().tolist())

        def item(self, *args: Any) -> Any:
            return as_guesses(super().item(*args))

        def __getitem__(self, key: Any) -> Any:
            found = super().__getitem__(key)
            return as_guesses(found.item()) if isinstance(found, np.integer) else found

        __index__ = __int__ = Guess.__index__  # type: ignore[assignment]

    return GuessedCounts


def _first(value: float, *_: float) -> float:
    return value


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Only what a flag passes through. Arithmetic on guesses would make a loss of 0 or of NaN.
_RULES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _COMPARISONS},
    **dict.fromkeys(("isnan", "isinf", "isposinf", "isneginf"), lambda *_: False),
    **dict.fromkeys(("logical_not", "bitwise_not"), operator.not_),
    **dict.fromkeys(("logical_and", "bitwise_and", "minimum"), min),
    **dict.fromkeys(("logical_or", "bitwise_or", "maximum", "add"), max),
    **dict.fromkeys(("any", "all", "sum", "count_nonzero", "max", "min", "amax", "amin"), _first),
    **dict.fromkeys(("to_copy", "clone", "stack", "cat"), _first),
    **dict.fromkeys(("copy", "fill"), lambda _, source: source),
    **dict.fromkeys(("full", "full_like", "new_full"), lambda _, value: value),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda *_: 0),
    "scalar_tensor": _first,
}
_RULES_OF_INTEGERS: dict[str, Callable[..., Any]] = _RULES | {"mul": min}


def guess_after(name: str, dtype: torch.dtype, args: Sequence[Any], guess_of: Callable[..., float]) -> float:
    """Of the result of the op with this name."""
    rule = (_RULES if dtype.is_floating_point else _RULES_OF_INTEGERS).get(name.strip("_"))
    if rule is None:
        return 1.0
    if rule is _first:
        return guess_of(args[0][0] if isinstance(args[0], list) else args[0])
    return float(rule(*map(guess_of, args[:2])))
