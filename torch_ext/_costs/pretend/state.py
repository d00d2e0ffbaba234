"""Puts back what a forward pass changes: tensors, gradients, module attributes and random state."""

import dataclasses
import functools
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

from torch_ext._compat.copies import keep_bindings, keep_items, keep_values
from torch_ext._compat.dispatch import OpOverload, tree_leaves
from torch_ext._compat.modes import EagerMode, modes_replaced
from torch_ext._compat.tensors import has_values, is_wrapper
from torch_ext._costs.pretend.fakes import effects_of
from torch_ext._costs.pretend.snapshot import Snapshot

_ATTRIBUTES_OF_EVERY_MODULE = vars(nn.Module()).keys()
_HOLD_NO_STATE = (int, float, str, NoneType, type, ModuleType, nn.Module)


def state_of(model: nn.Module, inputs: Any) -> list[Any]:
    """The tensors, generators and containers that the model and its inputs hold, each once."""
    found: dict[int, Any] = {}

    def visit(value: Any, *, enters_objects: bool) -> None:
        if isinstance(value, _HOLD_NO_STATE) or id(value) in found:
            return
        if isinstance(value, Tensor | torch.Generator):
            children = []
        elif isinstance(value, Mapping):
            children = list(value.values())
        elif isinstance(value, list | tuple | set | deque):
            children = list(value)
        elif enters_objects:  # Such as a cache of keys and values.
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            children = [getattr(value, "__dict__", ()), *(getattr(value, each.name, None) for each in fields)]
        else:
            return
        found[id(value)] = value
        for child in children:
            visit(child, enters_objects=enters_objects)

    visit(inputs, enters_objects=True)
    visit([*model.parameters(), *model.buffers()], enters_objects=False)
    for module in model.modules():
        attributes = [
            value for name, value in vars(module).items() if name not in _ATTRIBUTES_OF_EVERY_MODULE
        ]
        visit([*attributes, *(value for _, value in _script_attributes(module))], enters_objects=False)
    return list(found.values())


@contextmanager
def preserved(model: nn.Module, state: list[Any], *, copy_on_write: bool = False) -> Iterator[None]:
    """`copy_on_write` saves copying the weights, but misses a kernel that writes one through its pointer."""
    from torch_ext._costs.pretend.wrappers import fsdp1, fsdp2

    snapshot = Snapshot()
    on_write = _CopyOnWrite(snapshot)
    try:
        # The user's own modes have no business with the copies, and a FakeTensorMode would refuse them.
        with modes_replaced([]):
            tensors = [value for value in state if isinstance(value, Tensor)]
            for value in state:
                if isinstance(value, torch.Generator):
                    snapshot.callback(value.set_state, value.get_state())
                elif type(value) in (list, dict, set, deque, defaultdict, OrderedDict):
                    keep_items(snapshot, value)
            _keep_random_state(snapshot, {tensor.device for tensor in tensors if has_values(tensor)})
            shards = []
            for module in model.modules():
                for table in (vars(module), module._parameters, module._buffers):
                    if isinstance(table, dict):  # A TorchScript module keeps the last two elsewhere.
                        keep_items(snapshot, table)
                for set_attribute, value in _script_attributes(module):
                    snapshot.callback(set_attribute, value)
                shards += fsdp1.hidden_tensors(snapshot, module) + fsdp2.hidden_tensors(module)
            for tensor in filter(snapshot.is_new, tensors + shards):
                # FSDP frees weights without an op.
                can_wait = copy_on_write and isinstance(tensor, nn.Parameter) and not shards
                _keep_tensor(snapshot, tensor, on_write if can_wait else None)
        with on_write if on_write.waiting else nullcontext():
            yield
    finally:
        with modes_replaced([]):
            snapshot.close()


def _script_attributes(module: nn.Module) -> Iterator[tuple[Callable[[Any], None], Any]]:
    """The setter and the value of each attribute that TorchScript keeps for `module`."""
    if isinstance(module, torch.jit.ScriptModule):
        script: Any = module._c
        for name, value in torch._C._jit_debug_module_iterators(script)["named_attributes"]:  # type: ignore[attr-defined]
            if not isinstance(value, torch.ScriptObject):
                yield functools.partial(script.setattr, name), value


class _CopyOnWrite(EagerMode):
    """Copies a weight only before an op may change it, since copying all costs as much as the pass."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot
        self.waiting: dict[int | None, list[Tensor]] = {}

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(map(is_wrapper, types)):
            return NotImplemented
        for tensor in _exposed_to_writes(func, args, kwargs):
            for data in self.waiting.pop(_storage_of(tensor), ()):
                with modes_replaced([]):
                    keep_values(self._snapshot, data)
        return func(*args, **kwargs)


def _exposed_to_writes(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    # Only ATen's schemas can be trusted, and NumPy and other libraries get their pointers through detach.
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op is torch.ops.aten.detach.default:
        return tree_leaves((args, kwargs))
    effects = effects_of(op)
    return effects.written_in(args, kwargs) if effects.written else []


def _storage_of(value: Any) -> int | None:
    is_plain = type(value) in (Tensor, nn.Parameter) and torch._C._has_storage(value)
    return torch._C._storage_id(value) if is_plain else None  # type: ignore[attr-defined]


def _keep_tensor(snapshot: Snapshot, tensor: Tensor, on_write: _CopyOnWrite | None) -> None:
    if tensor.requires_grad and _is_leaf(tensor):  # The pass may call backward.
        snapshot.callback(_restore_gradient, tensor, tensor.grad)
        if tensor.grad is not None:
            _keep_tensor(snapshot, tensor.grad, on_write)
    if not tensor.is_inference():
        # A backward pass that has saved the tensor must not notice the writes.
        snapshot.enter_context(torch.autograd._unsafe_preserve_version_counter(tensor))
    for data in keep_bindings(snapshot, tensor):
        if on_write is not None and (storage := _storage_of(data)):
            on_write.waiting.setdefault(storage, []).append(data)
        else:
            keep_values(snapshot, data)


def _is_leaf(tensor: Tensor) -> bool:
    """`tensor.is_leaf` raises for some views whose base has been written since."""
    return not (tensor._base is not None and tensor._base.requires_grad) and tensor.is_leaf


def _restore_gradient(tensor: Tensor, gradient: Tensor | None) -> None:
    if tensor.grad is gradient:
        return
    if gradient is None or (gradient.shape, gradient.dtype) == (tensor.shape, tensor.dtype):
        tensor.grad = gradient
    else:  # FSDP keeps a whole gradient on a shard while it accumulates, which the setter would refuse.
        data, tensor.data = tensor.data, gradient
        tensor.grad, tensor.data = gradient, data


def _keep_random_state(snapshot: Snapshot, devices: set[torch.device]) -> None:
    snapshot.callback(torch.set_rng_state, torch.get_rng_state())
    for device in devices:
        if device.type not in ("cpu", "meta"):
            module = torch.get_device_module(device)
            snapshot.callback(module.set_rng_state, module.get_rng_state(device), device)
    snapshot.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        snapshot.callback(numpy.random.set_state, numpy.random.get_state())
