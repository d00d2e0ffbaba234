"""The values of tensors that do not come from weights. Each is computed only if the program reads it.

So a made-up batch takes no memory, and a sum over 1,024 ranks that is only divided by makes no rank run.
Values hold only what pickles, since those that depend on peers are computed by the job.
"""

import operator
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._compat.dispatch import outside_all_modes, tree_map_only
from torch_ext._graphs.calls.bookkeeping import on_cpu

SMALL_BYTES = 1 << 20
"""Larger values do not travel between ranks."""
COSTLY_BYTES = 1 << 28
"""Larger values are computed only for a data loader."""


class Output(NamedTuple):
    """One output of a rank's call."""

    rank: int
    call: int
    tensor: int


Steps = Generator["Lazy | Output | None", Any, Any]
"""Yields each value that it needs, gets it or None if it is unknown, and returns its own."""
Resolver = Callable[[Output], "Lazy | None"]


class CircularValue(Exception):
    """Ranks pass on what they have yet to receive from each other."""


class Lazy:
    """The result of `steps(*args)`, or `value`."""

    def __init__(self, steps: Callable[..., Steps] | None = None, *args: Any, value: Any = None) -> None:
        self._steps, self._args, self._value = steps, args, value
        self.needs_peers: bool = any(getattr(arg, "needs_peers", type(arg) is Output) for arg in args)
        self.is_for_loaders = False
        """Too costly, or too arbitrary, to compute for anything but a data loader."""

    def get(self, resolve: Resolver = lambda output: None, *, is_loading: bool = False) -> Any:
        """None if it is unknown. It may be asked again if `resolve` raises, and goes on from there."""
        if self._steps is None:
            return self._value
        # A chain of values may be longer than Python's stack.
        stack: list[tuple[Lazy | None, Steps]] = [(None, _ask(self))]
        entered: set[Lazy | None] = set()
        answer = None
        with outside_all_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            while stack:
                lazy, steps = stack[-1]
                try:
                    needed = steps.send(answer)
                except StopIteration as stop:
                    answer = stop.value
                    stack.pop()
                    entered.discard(lazy)
                    if lazy and answer is not None:
                        lazy._steps, lazy._args, lazy._value, lazy.needs_peers = None, (), answer, False
                    continue
                needed = resolve(needed) if isinstance(needed, Output) else needed
                answer = needed and needed._value
                if needed and needed._steps and (is_loading or not needed.is_for_loaders):
                    if needed in entered:
                        raise CircularValue
                    entered.add(needed)
                    stack.append((needed, needed._steps(*needed._args)))
        return answer


def _ask(value: Lazy | Output) -> Steps:
    return (yield value)


def received(output: Output) -> Lazy:
    return Lazy(_ask, output)


def all_of(*values: Lazy | Output | None) -> Steps:
    """The list of `values`, or None as soon as one is unknown."""
    known = []
    for lazy in values:
        if (value := (yield lazy)) is None:
            return None
        known.append(value)
    return known


def _apply(function: Callable[..., Any], *values: Lazy) -> Steps:
    known = yield from all_of(*values)
    return None if known is None else function(*known)


def derived(function: Callable[..., Any], *values: Lazy | None) -> Lazy:
    return Lazy(_apply, function, *values)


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

    def bytes_of(self, value: Tensor) -> Tensor:
        return self.fit(value).as_strided((value.numel(),), (1,)).view(torch.uint8)

    def view_of(self, memory: Tensor) -> Tensor:
        offset = memory.storage_offset() // self.dtype.itemsize + self.offset
        return torch.empty(0, dtype=self.dtype).set_(
            memory.untyped_storage(), offset, self.shape, self.strides
        )

    def blank(self) -> Tensor:
        """For an argument that gives only its dtype and shape."""
        return torch.zeros((), dtype=self.dtype).expand(self.shape)


class Contents:
    """A storage, as its last write and those before it."""

    def __init__(self, layout: Layout, value: Lazy | None, before: "Contents | None", is_whole: bool) -> None:
        """`is_whole` if the write fills the storage, in order."""
        self.layout, self.value, self.before, self.is_whole = layout, value, before, is_whole
        self.needs_peers: bool = any(each and each.needs_peers for each in (value, before))
        self._assembled: Lazy | None = None

    def read(self, layout: Layout, storage_bytes: int) -> Lazy | None:
        if layout == self.layout:
            return self.value and derived(layout.fit, self.value)
        if self.is_whole:
            return self.value and derived(layout.view_of, derived(self.layout.bytes_of, self.value))
        if storage_bytes <= SMALL_BYTES:
            return Lazy(_assemble, self, layout, storage_bytes)
        if self._assembled is None:  # A data set that was filled row by row is read row by row.
            whole = Layout(torch.uint8, (storage_bytes,), (1,), 0)
            self._assembled = Lazy(_assemble, self, whole, storage_bytes)
            self._assembled.is_for_loaders = storage_bytes > COSTLY_BYTES
        return derived(layout.view_of, self._assembled)


def _assemble(last: Contents, layout: Layout, storage_bytes: int) -> Steps:
    # From the last write backwards, so that what is overwritten or lies elsewhere is never asked for.
    memory = torch.zeros(storage_bytes, dtype=torch.uint8)
    missing = torch.zeros(storage_bytes, dtype=torch.bool)
    layout.bytes_in(missing).fill_(True)
    write: Contents | None = last
    count = int(missing.sum())
    while write and count:
        wanted = write.layout.bytes_in(missing)
        if found := int(wanted.sum()):
            if (value := (yield write.value)) is None:
                return None
            target = write.layout.bytes_in(memory)
            target.copy_(torch.where(wanted, write.layout.bytes_of(value).view(wanted.shape), target))
            wanted.fill_(False)
            count -= found
        write = write.before
    return None if count else layout.view_of(memory).clone()


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor among an op's arguments."""

    number: int


def run_op(
    op: Any, arguments: Any, *inputs: Tensor, written: Sequence[int], seed: int | None = None
) -> list[Any]:
    """The values that `op` leaves in the `written` inputs, and then what it returns."""
    tensors = [each.clone() if at in written else each for at, each in enumerate(inputs)]
    args, kwargs = tree_map_only(Slot, lambda slot: tensors[slot.number], arguments)
    if seed is None:
        result = op(*args, **on_cpu(kwargs))
    else:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            result = op(*args, **{key: each for key, each in on_cpu(kwargs).items() if key != "generator"})
    return [*(tensors[at] for at in written), result]


def item_of(values: Lazy | None, index: int) -> Lazy | None:
    return values and derived(operator.itemgetter(index), values)
