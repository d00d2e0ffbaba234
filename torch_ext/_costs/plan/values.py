"""The values of small tensors that come from constants. Each is computed only if the program reads it.

Reading may make other ranks run, so a sum over 1,024 ranks that is only divided by costs nothing.
"""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._compat.dispatch import outside_all_modes, tree_leaves, tree_map_only
from torch_ext._graphs.jit.local import on_cpu

LARGEST_BYTES = 1 << 20

Steps = Generator["Lazy | None", Any, Any]
"""Yields each value that it needs, gets it or None if it is unknown, and returns its own."""


class CircularValue(Exception):
    """Ranks pass on what they have yet to receive from each other."""


class Lazy:
    def __init__(self, steps: Callable[[], Steps] | None = None, value: Any = None) -> None:
        self._steps, self._value = steps, value

    def get(self) -> Any:
        """None if it is unknown. A chain of values may be longer than Python's stack."""
        if self._steps is None:
            return self._value
        stack, entered, answer = [(self, self._steps())], {self}, None
        with outside_all_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            while stack:
                lazy, steps = stack[-1]
                try:
                    needed = steps.send(answer)
                except StopIteration as stop:
                    answer = lazy._value = stop.value
                    lazy._steps = None
                    stack.pop()
                    continue
                answer = None if needed is None else needed._value
                if needed is not None and needed._steps is not None:
                    if needed in entered:
                        raise CircularValue
                    entered.add(needed)
                    stack.append((needed, needed._steps()))
        return answer


def all_of(values: Any) -> Steps:
    """The list of `values`, or None as soon as one is unknown."""
    known = []
    for lazy in values:
        if (value := (yield lazy)) is None:
            return None
        known.append(value)
    return known


def derived(function: Callable[..., Any], *values: Lazy | None) -> Lazy:
    def steps() -> Steps:
        known = yield from all_of(values)
        return None if known is None else function(*known)

    return Lazy(steps)


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def bytes_in(self, memory: Tensor) -> Tensor:
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        return memory.as_strided((*self.shape, size), (*strides, 1), self.offset * size)

    def fit(self, value: Tensor) -> Tensor:
        return value.reshape(self.shape).to(self.dtype).contiguous()


class Contents(NamedTuple):
    """A storage, as its last write and those before it."""

    layout: Layout
    value: Lazy | None
    before: "Contents | None"

    def read(self, layout: Layout, storage_bytes: int) -> Lazy | None:
        if layout == self.layout:
            return self.value and derived(layout.fit, self.value)
        return Lazy(functools.partial(self._assemble, layout, storage_bytes))

    def _assemble(self, layout: Layout, storage_bytes: int) -> Steps:
        # From the last write backwards, so that what is overwritten or lies elsewhere is never asked for.
        memory = torch.zeros(storage_bytes, dtype=torch.uint8)
        missing = torch.zeros(storage_bytes, dtype=torch.bool)
        layout.bytes_in(missing).fill_(True)
        write: Contents | None = self
        while write and missing.any():
            wanted = write.layout.bytes_in(missing)
            if wanted.any():
                if (value := (yield write.value)) is None:
                    return None
                data = write.layout.fit(value).flatten().view(torch.uint8).view(wanted.shape)
                target = write.layout.bytes_in(memory)
                target.copy_(torch.where(wanted, data, target))
                wanted.fill_(False)
            write = write.before
        if missing.any():
            return None
        return layout.bytes_in(memory).flatten().clone().view(layout.dtype).view(layout.shape)


def result_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[Any]) -> Lazy:
    """The values that `op` leaves in `written`, and then what it returns. Its tensors are given as lazies."""

    def steps() -> Steps:
        lazies = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Lazy)]
        if (known := (yield from all_of(lazies))) is None:
            return None
        values = {lazy: value.clone() for lazy, value in zip(lazies, known, strict=True)}
        real_args, real_kwargs = tree_map_only(Lazy, values.get, (args, kwargs))
        result = op(*real_args, **on_cpu(real_kwargs))
        return [*map(values.get, written), result]

    return Lazy(steps)
