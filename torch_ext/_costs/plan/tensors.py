"""A rank's fake tensors: makes them, and follows their memory and their values through ops."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_ext._compat.dispatch import tree_map_only
from torch_ext._compat.tensors import has_values
from torch_ext._costs.plan.events import Compute
from torch_ext._costs.plan.memory import Block, Memory
from torch_ext._costs.plan.places import current_place
from torch_ext._costs.plan.unknown import ValueNeeded
from torch_ext._costs.plan.values import LARGEST_BYTES, Contents, Layout, Lazy, derived, result_of
from torch_ext._costs.pretend.fakes import NEEDS_VALUES, Effects, Fakes


def tensors_in(*values: Any) -> Iterator[Tensor]:
    """As tree_leaves would find them in an op's arguments, in a fraction of its time."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def written_by(effects: Effects, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return [*tensors_in(*(args[at] if at < len(args) else kwargs.get(name) for at, name in effects.written))]


class Tensors:
    def __init__(self, read: Callable[[Lazy | None], Any]) -> None:
        self.memory = Memory()
        self.refusal: ValueNeeded | None = None
        """The last one. torch's argument parser swallows errors, and raises its own."""
        self._read = read
        self.fakes = Fakes()
        self._stand_ins = WeakIdKeyDictionary()

    def adopt(self, tensor: Tensor, during: Compute | None) -> Tensor:
        """A fake that stands for a tensor from elsewhere, which is never written."""
        if self.fakes.owns(tensor):
            return tensor
        if tensor.layout != torch.strided:
            return self.fakes.convert(tensor)
        storage = tensor.untyped_storage()
        if storage not in self._stand_ins:
            self._stand_ins[storage] = torch.UntypedStorage(storage.nbytes(), device="meta")
            block = self.memory.add(self._stand_ins[storage], during)
            if has_values(tensor) and storage.nbytes() <= LARGEST_BYTES:
                data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).cpu().clone()
                block.contents = Contents(Layout.of(data), Lazy(value=data), None)
        meta = torch.empty(0, dtype=tensor.dtype, device="meta")
        meta.set_(self._stand_ins[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
        return self.fakes.wrap(meta, tensor.device)

    def empty(
        self, shape: torch.Size, dtype: torch.dtype, device: torch.device, during: Compute | None
    ) -> Tensor:
        meta = torch.empty(shape, dtype=dtype, device="meta")
        self.memory.add(meta.untyped_storage(), during)
        return self.fakes.wrap(meta, device)

    def lazy(self, tensor: Tensor) -> Lazy | None:
        block = self.memory.find(tensor)
        return block.read(tensor) if block else None

    def value(self, tensor: Tensor) -> Tensor | None:
        return self._read(self.lazy(tensor))

    def refuse(self, use: str) -> ValueNeeded:
        self.refusal = ValueNeeded(current_place(), use)
        return self.refusal

    def run(
        self, op: Any, effects: Effects, args: Sequence[Any], kwargs: dict[str, Any], during: Compute | None
    ) -> tuple[Any, list[Block]]:
        """The op's result, and the storages that it wrote."""
        if effects.is_view:
            return self.fakes.run(op, args, kwargs), []
        written = written_by(effects, args, kwargs) if effects.touches_data else []
        values = self._values_after(op, effects, args, kwargs, written) if effects.is_repeatable else None
        try:
            result = self.fakes.run(op, args, kwargs)
        except NEEDS_VALUES:
            if (known := self._read(values)) is None:
                raise self.refuse(f"it needs the result of {op}") from None
            result = tree_map_only(Tensor, lambda real: self.adopt(real, during), known[-1])

        blocks = []
        for place, tensor in enumerate(written):
            if block := self.memory.find(tensor):
                self.memory.resize(block, tensor.untyped_storage().nbytes(), during)
                block.write(tensor, values and derived(operator.itemgetter(place), values))
                blocks.append(block)
        for place, tensor in enumerate(tensors_in(result)):
            if tensor.layout != torch.strided:
                continue
            storage = tensor.untyped_storage()
            if block := self.memory.of_storage(storage):
                self.memory.resize(block, storage.nbytes(), during)
            else:
                blocks.append(self.memory.add(storage, during))
                blocks[-1].write(tensor, values and derived(_returned(place), values))
        return result, blocks

    def _values_after(
        self, op: Any, effects: Effects, args: Sequence[Any], kwargs: dict[str, Any], written: list[Tensor]
    ) -> Lazy | None:
        lazies: dict[int, Lazy | None] = {}
        named = [*enumerate(args), *kwargs.items()]
        for tensor in tensors_in(*(value for key, value in named if key not in effects.unread)):
            lazies[id(tensor)] = self.lazy(tensor)
            if lazies[id(tensor)] is None:
                return None
        for tensor in tensors_in(*(value for key, value in named if key in effects.unread)):
            lazies.setdefault(id(tensor), _blank(tensor))
        lazy_args, lazy_kwargs = tree_map_only(Tensor, lambda tensor: lazies[id(tensor)], (args, kwargs))
        return result_of(op, lazy_args, lazy_kwargs, [lazies[id(tensor)] for tensor in written])


def _returned(place: int) -> Callable[[list[Any]], Tensor]:
    return lambda values: [*tensors_in(values[-1])][place]


def _blank(tensor: Tensor) -> Lazy:
    """For an argument that gives only its dtype or shape. Of a large one no small result needs the shape."""
    shape, dtype = tensor.shape if tensor.nbytes <= LARGEST_BYTES else (0,), tensor.dtype
    return derived(lambda: torch.empty(shape, dtype=dtype, device="cpu"))
