"""Puts back what a forward pass changes: tensors, module attributes and random state."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


def tensors_of(model: nn.Module) -> list[Tensor]:
    """Parameters, buffers and tensors kept as plain attributes."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    return [
        *model.parameters(),
        *model.buffers(),
        *(value for value in attributes if isinstance(value, Tensor)),
    ]


@contextmanager
def preserved(model: nn.Module, tensors: Sequence[Tensor]) -> Iterator[None]:
    with ExitStack() as restore:
        restore.enter_context(_random_state({tensor.device for tensor in tensors}))
        for module in model.modules():
            for table in (vars(module), module._parameters, module._buffers):
                restore.callback(_restore_table, table, dict(table))
        for tensor in tensors:
            if not tensor.is_meta:
                # On the host, since the model may fill most of its device.
                restore.callback(_restore_tensor, tensor, tensor.data, tensor.data.to("cpu", copy=True))
        yield


def _restore_table(table: dict, contents: dict) -> None:
    table.clear()
    table.update(contents)


def _restore_tensor(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        if type(data) is Tensor:
            tensor.data = data  # Momentum encoders rebind it.
        if data.layout != torch.strided or not torch.equal(data.cpu(), values):
            data.copy_(values)


@contextmanager
def _random_state(devices: set[torch.device]) -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            if device.type not in ("cpu", "meta"):
                module = torch.get_device_module(device)
                restore.callback(module.set_rng_state, module.get_rng_state(device), device)
        restore.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            restore.callback(numpy.random.set_state, numpy.random.get_state())
        yield
