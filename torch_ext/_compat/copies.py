"""Puts a container's items or a tensor's data back when an ExitStack closes, unseen by autograd."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat.tensors import has_values, plain_tensors


def keep_items(undo: ExitStack, items: Any) -> None:
    undo.callback(items.update if isinstance(items, set | dict) else items.extend, copy.copy(items))
    undo.callback(items.clear)


def keep_bindings(undo: ExitStack, tensor: Tensor) -> Iterator[Tensor]:
    """Undoes assignments to `tensor.data`, as by a momentum encoder. Yields the data, for `keep_values`."""
    for plain in plain_tensors(tensor):
        if has_values(plain) and not _is_freed(plain):
            data = plain.detach() if plain.is_mkldnn else plain.data
            undo.callback(_rebind, plain, data)
            yield data


def keep_values(undo: ExitStack, data: Tensor) -> None:
    # On the host, since the model may fill most of its device.
    undo.callback(_restore_values, data, data.clone() if data.is_cpu else data.cpu())


def _is_freed(tensor: Tensor) -> bool:
    """FSDP keeps views of gathered weights whose memory it has given back. Reading one would crash."""
    return tensor.layout == torch.strided and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def _rebind(tensor: Tensor, data: Tensor) -> None:
    if type(data) is Tensor:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = data


def _restore_values(data: Tensor, values: Tensor) -> None:
    with torch.inference_mode(data.is_inference()):
        if not _is_freed(data) and not _is_known_equal(data, values):
            data.copy_(values)


def _is_known_equal(data: Tensor, values: Tensor) -> bool:
    """By their bytes, as a NaN equals nothing, and some dtypes cannot be compared."""
    if data.layout != torch.strided or data.is_nested or data.is_quantized:
        return False
    plain = (each.cpu().resolve_conj().resolve_neg() for each in (data, values))
    return torch.equal(*(each.unsqueeze(-1).view(torch.uint8) for each in plain))
