"""Ops whose results take their shapes from the values of some arguments only, as in `logits[labels >= 0]`.

A rule gets those arguments with their values, and the others as meta tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._compat.tensors import tensors_in

_aten = torch.ops.aten


class Rule(NamedTuple):
    deciding: Callable[[Sequence[Any]], Sequence[Any]]
    """Picks them from the op's arguments."""
    result: Callable[..., Any]


def _masks(args: Sequence[Any]) -> list[Tensor]:
    return [index for index in tensors_in(args[1]) if index.dtype in (torch.bool, torch.uint8)]


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    repeats = torch.broadcast_shapes(input.shape, mask.shape).numel() // max(1, mask.numel())
    return input.new_empty(repeats * int(mask.count_nonzero()))


def _bincount(input: Tensor, weights: Tensor, minlength: int = 0) -> Tensor:
    dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
    return weights.new_empty(len(input.bincount(minlength=minlength)), dtype=dtype)


def _ctc_loss(log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, *_: Any) -> tuple:
    steps, samples, _classes = log_probs.shape
    return log_probs.new_empty(samples), log_probs.new_empty(samples, steps, 2 * max(target_lengths) + 1)


RULES: dict[Any, Rule] = {
    _aten.index.Tensor: Rule(_masks, _aten.index.Tensor),
    _aten.masked_select.default: Rule(lambda args: args[1:], _masked_select),
    _aten.bincount.default: Rule(lambda args: args[:1], _bincount),
    _aten._ctc_loss.default: Rule(lambda args: (), _ctc_loss),
}
