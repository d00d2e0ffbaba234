"""Puts back what a forward pass changes: tensors, gradients, module attributes and random state."""

import dataclasses
import inspect
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torch_ext._compat.modes import modes_replaced
from torch_ext._compat.tensors import has_values, is_freed, is_leaf, keeping_version, plain_tensors
from torch_ext._costs.pretend.modules import script_attributes, tables_of
from torch_ext._costs.pretend.snapshot import Snapshot

_ATTRIBUTES_OF_EVERY_MODULE = vars(nn.Module()).keys()


def state_of(model: nn.Module, inputs: Any) -> list[Any]:
    """The tensors, generators and containers that the model and its inputs hold, each once."""
    found: dict[int, Any] = {}

    def visit(value: Any, *, enters_objects: bool) -> None:
        if id(value) in found or isinstance(value, type | nn.Module) or inspect.ismodule(value):
            return
        if isinstance(value, Mapping):
            children = list(value.values())
        elif isinstance(value, list | tuple | set | deque):
            children = list(value)
        elif isinstance(value, Tensor | torch.Generator):
            children = []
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
        visit([*attributes, *(value for _, value in script_attributes(module))], enters_objects=False)
    return list(found.values())


@contextmanager
def preserved(model: nn.Module, state: list[Any]) -> Iterator[None]:
    from torch_ext._costs.pretend.wrappers import fsdp1, fsdp2

    snapshot = Snapshot()
    try:
        # The user's own modes have no business with the copies, and a FakeTensorMode would refuse them.
        with modes_replaced([]):
            tensors = [value for value in state if isinstance(value, Tensor)]
            for value in state:
                if isinstance(value, torch.Generator):
                    snapshot.callback(value.set_state, value.get_state())
                elif type(value) in (list, dict, set, deque, defaultdict, OrderedDict):
                    snapshot.keep_items(value)
            _keep_random_state(snapshot, {tensor.device for tensor in tensors if has_values(tensor)})
            for module in model.modules():
                for table in tables_of(module):
                    snapshot.keep_items(table)
                for set_attribute, value in script_attributes(module):
                    snapshot.callback(set_attribute, value)
                tensors += fsdp1.hidden_tensors(snapshot, module) + fsdp2.hidden_tensors(module)
            for tensor in filter(snapshot.is_new, tensors):
                _keep_tensor(snapshot, tensor)
        yield
    finally:
        with modes_replaced([]):
            snapshot.close()


def _keep_tensor(snapshot: Snapshot, tensor: Tensor) -> None:
    if tensor.requires_grad and is_leaf(tensor):  # The pass may call backward.
        snapshot.callback(_restore_gradient, tensor, tensor.grad)
        if tensor.grad is not None:
            _keep_tensor(snapshot, tensor.grad)
    if not tensor.is_inference():
        snapshot.enter_context(keeping_version(tensor))
    for plain in plain_tensors(tensor):
        if has_values(plain) and not is_freed(plain):
            data = plain.detach() if plain.is_mkldnn else plain.data
            # On the host, since the model may fill most of its device.
            snapshot.callback(_restore_tensor, plain, data, data.clone() if data.is_cpu else data.cpu())


def _restore_gradient(tensor: Tensor, gradient: Tensor | None) -> None:
    if tensor.grad is gradient:
        return
    if gradient is None or (gradient.shape, gradient.dtype) == (tensor.shape, tensor.dtype):
        tensor.grad = gradient
    else:  # FSDP keeps a whole gradient on a shard while it accumulates, which the setter would refuse.
        data, tensor.data = tensor.data, gradient
        tensor.grad, tensor.data = gradient, data


def _restore_tensor(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        if type(data) is Tensor:
            tensor.data = data  # Momentum encoders rebind it.
        if not is_freed(data) and not _is_known_equal(data, values):
            data.copy_(values)


def _is_known_equal(data: Tensor, values: Tensor) -> bool:
    """By their bytes, as a NaN equals nothing, and some dtypes cannot be compared."""
    if data.layout != torch.strided or data.is_nested or data.is_quantized:
        return False
    plain = (each.cpu().resolve_conj().resolve_neg() for each in (data, values))
    return torch.equal(*(each.unsqueeze(-1).view(torch.uint8) for each in plain))


def _keep_random_state(snapshot: Snapshot, devices: set[torch.device]) -> None:
    snapshot.callback(torch.set_rng_state, torch.get_rng_state())
    for device in devices:
        if device.type not in ("cpu", "meta"):
            module = torch.get_device_module(device)
            snapshot.callback(module.set_rng_state, module.get_rng_state(device), device)
    snapshot.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        snapshot.callback(numpy.random.set_state, numpy.random.get_state())
