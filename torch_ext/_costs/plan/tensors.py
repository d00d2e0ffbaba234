"""A rank's fake tensors: makes them, and follows their memory and their values through ops."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_ext._compat.dispatch import short_name, tree_map_only
from torch_ext._compat.tensors import has_values, tensors_in
from torch_ext._costs.counter.op_families import may_be_heavy
from torch_ext._costs.counter.torch_ops import name_of
from torch_ext._costs.plan import shapes, values
from torch_ext._costs.plan.events import Compute
from torch_ext._costs.plan.gpu.device import GPU, cuda, device_of, is_on_gpu
from torch_ext._costs.plan.guesses import ValueNeeded, guess_after
from torch_ext._costs.plan.memory import Block, Memory
from torch_ext._costs.plan.source_lines import current_line
from torch_ext._costs.plan.values import COSTLY_BYTES, SMALL_BYTES, Layout, Lazy, Resolver, derived
from torch_ext._costs.pretend.fakes import NEEDS_VALUES, Effects, Fakes, FakeTensor

_aten = torch.ops.aten
_COMPARES_ALL = (_aten.equal.default, _aten.allclose.default)
_NUMBER_IN = _aten._local_scalar_dense.default
_FILLS_BY_INDEX = ("scatter_", "index_put_", "index_copy_")
_DRAWS_NORMALLY = ("randn", "randn_like", "normal", "normal_")


class Tensors:
    def __init__(self, fakes: Fakes, resolve: Resolver) -> None:
        self.memory, self.fakes = Memory(), fakes
        self.refusal: ValueNeeded | None = None
        """The last one. torch's argument parser swallows errors, and raises its own."""
        self.guessed_at: dict[str, None] = {}
        self.was_given_a_guess = False
        """Set while a function of torch runs whose argument was a guess."""
        self._resolve = resolve
        self._stand_ins = WeakIdKeyDictionary()
        self._gpu_generator = torch.Generator().manual_seed(0)

    def adopt(self, tensor: Tensor, during: Compute | None) -> Tensor:
        """A fake that stands for a real tensor, which is never written."""
        if self.fakes.owns(tensor):
            return tensor
        if tensor.layout != torch.strided:
            return self.fakes.convert(tensor)
        storage, device = tensor.untyped_storage(), GPU if is_on_gpu(tensor) else device_of(tensor)
        if storage not in self._stand_ins:
            self._stand_ins[storage] = torch.UntypedStorage(storage.nbytes(), device="meta")
            block = self.memory.add(self._stand_ins[storage], device == GPU, during)
            if storage.device.type == "cpu":
                block.source = None if self.was_given_a_guess else weakref.ref(storage)
                block.guess = float(tensor.item().real) if tensor.numel() == 1 else 1.0
        meta = torch.empty(0, dtype=tensor.dtype, device="meta")
        meta.set_(self._stand_ins[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
        return self.fakes.wrap(meta, device)

    def adopt_for_good(self, tensor: Tensor, during: Compute | None) -> Tensor:
        """For a real tensor that the program never sees, and which is about to be freed."""
        fake = self.adopt(tensor, during)
        if (block := self.memory.find(fake)) and not self.fakes.owns(tensor):
            block.source = block.source and tensor.untyped_storage
            del self._stand_ins[tensor.untyped_storage()]
        return fake

    def stand_in_for(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """For `set_`, which puts a fake tensor on it."""
        if storage.device.type != "cpu":
            return storage
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        return self.adopt_for_good(data, None).untyped_storage()

    def is_as_it_was(self, tensor: Tensor) -> bool:
        """Whether it is real, and the plan has not pretended to write it."""
        if not has_values(tensor) or tensor.layout != torch.strided:
            return has_values(tensor)
        if (stand_in := self._stand_ins.get(tensor.untyped_storage())) is None:
            return not is_on_gpu(tensor)
        return bool((block := self.memory.of_storage(stand_in)) and block.source)

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, during: Compute | None
    ) -> Tensor:
        meta = torch.empty(shape, dtype=dtype, device="meta")
        self.memory.add(meta.untyped_storage(), device == GPU, during)
        return self.fakes.wrap(meta, device)

    def lazy(self, tensor: Tensor) -> Lazy | None:
        block = self.memory.find(tensor)
        return block.read(tensor) if block else None

    def read(self, value: Lazy | None, *, is_loading: bool = False) -> Any:
        """None if it is unknown. Other ranks may have to run first."""
        return value and value.get(self._resolve, is_loading=is_loading)

    def guess(self, tensor: Tensor) -> float:
        self.guessed_at[current_line()] = None
        return self._guess_of(tensor)

    def refuse(self, use: str) -> ValueNeeded:
        self.refusal = ValueNeeded(current_line(), use)
        return self.refusal

    def run(
        self, op: Any, effects: Effects, args: Sequence[Any], kwargs: dict[str, Any], during: Compute | None
    ) -> tuple[Any, list[Block]]:
        """The op's result, and the storages that it wrote."""
        if effects.is_view:
            return self.fakes.run(op, args, kwargs), []
        written = effects.written_in(args, kwargs) if effects.touches_data else []
        after = self._values_after(op, effects, args, kwargs, written) if effects.is_repeatable else None
        try:
            result = self.fakes.run(op, args, kwargs)
        except NEEDS_VALUES:
            result = self._by_values(op, after, args, during)
        except RuntimeError as error:
            if str(GPU) not in str(error):
                raise
            raise RuntimeError(str(error).replace(str(GPU), str(cuda()))) from None
        if isinstance(result, FakeTensor) and result.dim() == 0 and "device" not in kwargs and not written:
            result.fake_device = GPU if any(map(is_on_gpu, tensors_in(*args))) else result.fake_device

        changed: list[tuple[Block, Tensor, Lazy | None]] = []
        for at, tensor in enumerate(written):
            if block := self.memory.find(tensor):
                self.memory.resize(block, tensor.untyped_storage().nbytes(), during)
                changed.append((block, tensor, values.item_of(after, at)))
        for at, tensor in enumerate(tensors_in(result)):
            if tensor.layout != torch.strided:
                continue
            storage = tensor.untyped_storage()
            if block := self.memory.of_storage(storage):
                self.memory.resize(block, storage.nbytes(), during)
            else:
                block = self.memory.add(storage, is_on_gpu(tensor), during)
                changed.append((block, tensor, after and derived(functools.partial(_returned, at), after)))
        for block, tensor, value in changed:
            if after and tensor.nbytes > COSTLY_BYTES:
                after.is_for_loaders = True
            block.guess = guess_after(name_of(op).partition("::")[2], tensor.dtype, args, self._guess_of)
            block.write(tensor, value)
            block.is_blank = not effects.touches_data
        return result, [block for block, _, _ in changed]

    def _by_values(self, op: Any, after: Lazy | None, args: Sequence[Any], during: Compute | None) -> Any:
        """The result of an op whose shapes depend on values, or which returns a number."""
        if (known := self.read(after)) is not None:
            device = device_of(next(tensors_in(*args)))
            return tree_map_only(Tensor, lambda real: self._fake_of(real, device, during), known[-1])
        if op in shapes.RULES and (metas := self._by_rule(shapes.RULES[op], args)) is not None:
            device = device_of(args[0])
            return tree_map_only(Tensor, lambda t: self.empty(t.shape, t.dtype, device, during), metas)
        if op in _COMPARES_ALL:
            return self.guess(args[0]) == self.guess(args[1])
        if op is _NUMBER_IN and (args[0].is_floating_point() or args[0].dtype == torch.bool):
            return (float if args[0].is_floating_point() else bool)(self.guess(args[0]))
        raise self.refuse(f"it needs the result of {op}") from None

    def _by_rule(self, rule: shapes.Rule, args: Sequence[Any]) -> Any:
        known = {id(tensor): self.read(self.lazy(tensor)) for tensor in tensors_in(rule.deciding(args))}
        if any(value is None for value in known.values()):
            return None

        def stand_in(tensor: Tensor) -> Tensor:
            return known.get(id(tensor), torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

        return rule.result(*tree_map_only(Tensor, stand_in, args))

    def _fake_of(self, real: Tensor, device: torch.device, during: Compute | None) -> Tensor:
        fake = self.empty(real.shape, real.dtype, device, during)
        self.memory.blocks_of([fake])[0].write(fake, Lazy(value=real))
        return fake

    def _guess_of(self, operand: Any) -> float:
        if not isinstance(operand, Tensor):
            return operand if isinstance(operand, int | float) else 1.0
        return block.guess if (block := self.memory.find(operand)) else 1.0

    def _values_after(
        self, op: Any, effects: Effects, args: Sequence[Any], kwargs: dict[str, Any], written: list[Tensor]
    ) -> Lazy | None:
        if self.was_given_a_guess or any(each.holds_weights for each in self.memory.blocks_of(written)):
            return None
        lazies: dict[int, Lazy | None] = {}
        named = [*enumerate(args), *kwargs.items()]
        read = [*tensors_in(*(value for key, value in named if key not in effects.unread))]
        for tensor in read:
            lazies[id(tensor)] = self.lazy(tensor)
            if lazies[id(tensor)] is None:
                if not (written and tensor is written[0] and self._is_filled_by_index(op, tensor)):
                    return None
                lazies[id(tensor)] = derived(Layout.of(tensor).blank)
        for tensor in tensors_in(*(value for key, value in named if key in effects.unread)):
            lazies.setdefault(id(tensor), derived(Layout.of(tensor).blank))
        slots = {key: values.Slot(number) for number, key in enumerate(lazies)}
        arguments = tree_map_only(Tensor, lambda tensor: slots[id(tensor)], (args, kwargs))
        run = functools.partial(values.run_op, op, written=[slots[id(each)].number for each in written])
        if effects.is_random:
            return self._drawn(op, args, kwargs, functools.partial(run, arguments), list(lazies.values()))
        after = derived(functools.partial(run, arguments), *lazies.values())
        after.is_for_loaders = any(each.nbytes > SMALL_BYTES for each in read) and may_be_heavy(name_of(op))
        return after

    def _is_filled_by_index(self, op: Any, tensor: Tensor) -> bool:
        """As when a permutation is inverted into an empty tensor."""
        return short_name(op) in _FILLS_BY_INDEX and all(
            each.is_blank for each in self.memory.blocks_of([tensor])
        )

    def _drawn(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[..., Any], inputs: list[Any]
    ) -> Lazy:
        """A small draw on the CPU is made now, as in a real run. Others get a seed, in case they are read."""
        first = next(tensors_in(*args), None)
        is_gpus = kwargs.get("device", first is not None and device_of(first)) == GPU
        # No plan should depend on the numbers that stand for activations, or that a GPU would draw otherwise.
        is_made_up = is_gpus or short_name(op) in _DRAWS_NORMALLY
        if not is_made_up and not any(each.needs_peers for each in inputs):
            sizes = (each.nbytes for each in tensors_in(self.fakes.run(op, args, kwargs), *args))
            if max(sizes) <= SMALL_BYTES and (known := derived(run, *inputs).get()) is not None:
                return Lazy(value=known)
        generator = self._gpu_generator if is_gpus else kwargs.get("generator")
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
        after = derived(functools.partial(run, seed=seed), *inputs)
        after.is_for_loaders = is_made_up
        return after


def _returned(index: int, after: list[Any]) -> Tensor:
    return [*tensors_in(after[-1])][index]
