"""Sees the arguments of torch's functions before torch parses them: a GPU named by an int, and guesses."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ext._compat import temporary
from torch_ext._compat.tensors import tensors_in
from torch_ext._costs.plan.gpu import device
from torch_ext._costs.plan.guesses import Guess
from torch_ext._costs.plan.tensors import Tensors

_FROM_DATA = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, Tensor.new_tensor: 1}
"""With the index of that argument."""
_TAKES_NO_SIZE = re.compile(r"i?(add|r?sub|mul|(true|r)?div|pow|fill|eq|ne|[lg][te])")


class Arguments(TorchFunctionMode):
    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self._tensors = tensors

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or not device.is_in_program():
            return func(*args, **kwargs or {})
        if func is torch.device:
            return func("cuda", *args) if args and type(args[0]) is int else func(*args, **kwargs or {})
        kwargs = device.without_cuda(kwargs or {})
        if func in _FROM_DATA and len(args) > _FROM_DATA[func]:
            return self._from_data(func, args, kwargs)
        if func is torch.arange:  # The one size that may be a float.
            args = [each.item() if isinstance(each, Tensor) else each for each in args]
            if _holds_guess(args):
                raise self._tensors.refuse("it ends a range")
        if self._tensors.guessed_at and any(map(_holds_guess, (*args, *kwargs.values()))):
            return self._with_guess(func, args, kwargs)
        # The CPU's autocast would take them for its own.
        is_exempt = torch.is_autocast_enabled("cpu") and any(map(device.is_on_gpu, tensors_in(*args)))
        with _without_cpu_autocast() if is_exempt else nullcontext():
            return func(*args, **kwargs)

    def _from_data(self, func: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """torch fills a real tensor, and would lose the index that makes it the GPU's."""
        *owner, data = args[: _FROM_DATA[func] + 1]
        target = kwargs.get("device") or (device.device_of(owner[0]) if owner else None)
        if isinstance(data, Tensor):
            return func(*args, **kwargs)
        guessed: list[bool] = []
        data = self._numbers(data, guessed) if self._tensors.guessed_at or _starts_with_tensor(data) else data
        with temporary.attribute(self._tensors, "was_given_a_guess", bool(guessed)):
            if target != device.GPU:
                return func(*owner, data, *args[len(owner) + 1 :], **kwargs)
            requires_grad = kwargs.pop("requires_grad", False)
            made = func(*owner, data, *args[len(owner) + 1 :], **kwargs | {"device": "cpu"})
        return made.to(target).requires_grad_(requires_grad)

    def _numbers(self, data: Any, guessed: list[bool]) -> Any:
        if isinstance(data, list | tuple):
            return [self._numbers(each, guessed) for each in data]
        if isinstance(data, Tensor) and data.numel() == 1 and not data.is_floating_point():
            data = data.item()
        if isinstance(data, Tensor) and data.numel() == 1 and isinstance(data.item(), Guess):
            guessed.append(True)
        if isinstance(data, Guess):
            guessed.append(True)
            return data.plain()
        return data

    def _with_guess(self, func: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        takes_count = _TAKES_NO_SIZE.fullmatch(name)
        plain = [each.plain() if isinstance(each, Guess) and takes_count else each for each in args]
        if name in ("getitem", "setitem") and _holds_guess(args[1]):
            raise self._tensors.refuse("it indexes with the result of item() or tolist()")
        try:
            with temporary.attribute(self._tensors, "was_given_a_guess", True):
                return func(*plain, **kwargs)
        except TypeError:
            raise self._tensors.refuse("it passes on the result of item() or tolist()") from None


def _holds_guess(value: Any) -> bool:
    if isinstance(value, slice):
        return _holds_guess((value.start, value.stop, value.step))
    return any(map(_holds_guess, value)) if isinstance(value, list | tuple) else isinstance(value, Guess)


def _starts_with_tensor(data: Any) -> bool:
    """Or has one early: a search of all the data would take longer than torch's own reading of it."""
    if isinstance(data, list | tuple):
        return any(map(_starts_with_tensor, data[:16]))
    return isinstance(data, Tensor)


def _without_cpu_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU))  # type: ignore[attr-defined]
