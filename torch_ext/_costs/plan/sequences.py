"""Sequences and pieces of unequal lengths, which torch reads through a pointer. Batch sizes stay real."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn
from torch.library import Library

from torch_ext._compat.dispatch import outside_all_modes, tree_leaves
from torch_ext._costs.plan.guesses import Guess, ValueNeeded
from torch_ext._costs.plan.source_lines import current_line

_NO_REDUCTION = 0


def _listed(sizes: Tensor, use: str = "it packs sequences by their lengths") -> Any:
    listed = sizes.tolist()
    if any(isinstance(size, Guess) for size in tree_leaves(listed)):
        raise ValueNeeded(current_line(), use)
    return listed


def _transposed(sizes: list[int]) -> Tensor:
    """The batch sizes of these lengths, or the lengths of these batch sizes."""
    with outside_all_modes():
        return (torch.tensor(sizes) > torch.arange(sizes[0]).unsqueeze(1)).sum(1)


def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    listed, steps = _listed(lengths), input.transpose(0, 1) if batch_first else input
    if not listed or listed[-1] <= 0 or listed != sorted(listed, reverse=True) or listed[0] > len(steps):
        raise RuntimeError(f"cannot pack {len(steps)} steps by the lengths {listed!r:.80}")
    sizes = _transposed(listed)
    rows = [step * steps.size(1) + row for step, size in enumerate(sizes.tolist()) for row in range(size)]
    return steps.flatten(0, 1).index_select(0, torch.tensor(rows).to(input.device)), sizes


def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: Any, length: int
) -> tuple[Tensor, Tensor]:
    sizes = _listed(batch_sizes)
    rows = [step * sizes[0] + row for step, size in enumerate(sizes) for row in range(size)]
    padded = data.new_full((max(length, len(sizes)) * sizes[0], *data.shape[1:]), padding)
    padded = padded.index_copy(0, torch.tensor(rows).to(data.device), data).unflatten(0, (-1, sizes[0]))
    return padded.transpose(0, 1) if batch_first else padded, _transposed(sizes)


def _split(input: Tensor, places: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return input.tensor_split(_listed(places, "it splits a tensor there"), dim)


def _ctc_loss(log_probs: Tensor, targets: Tensor, steps: Any, lengths: Any, *options: Any) -> Tensor:
    """Only the shapes and what is saved matter, since a loss has no values."""
    sizes = (each if isinstance(each, list) else _listed(each.flatten()) for each in (steps, lengths))
    batch = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    losses = torch.ops.aten._ctc_loss.default(batch, targets.to(batch.device), *sizes)[0]
    return losses if options[1:2] == (_NO_REDUCTION,) and batch is log_probs else losses.sum()


def _ctc_gradient(gradient: Tensor, log_probs: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(log_probs)


def unpadded_share(
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    *_: Any,
    **__: Any,
) -> Fraction:
    """Of the encoder's FLOPs. In evaluation it skips the padding by nesting, which fakes cannot do."""
    layer, padding = encoder.layers[0], src_key_padding_mask
    if (
        padding is None
        or mask is not None
        or layer.training
        or src.dim() != 3
        or not (encoder.use_nested_tensor and torch.backends.mha.get_fastpath_enabled())
        or torch.is_autocast_enabled()
        or (torch.is_grad_enabled() and any(each.requires_grad for each in (src, *layer.parameters())))
    ):
        return Fraction(1)
    is_token = padding == 0
    lengths = is_token.sum(1).tolist()
    if isinstance(lengths[0], Guess) or (is_token[:, 1:] > is_token[:, :-1]).any():
        return Fraction(1)

    def cost(length: int) -> int:
        return length * (2 * src.size(2) + layer.linear1.out_features + length)

    return Fraction(sum(map(cost, lengths)), len(src) * cost(src.size(1)))


KERNELS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._pack_padded_sequence.default: _pack,
    torch.ops.aten._pad_packed_sequence.default: _pad,
    torch.ops.aten.tensor_split.tensor_indices_or_sections: _split,
    torch.ops.aten.ctc_loss.IntList: _ctc_loss,
    torch.ops.aten.ctc_loss.Tensor: _ctc_loss,
}


def install(library: Library) -> None:
    for op, kernel in KERNELS.items():
        library.impl(op, kernel, "AutogradCPU", allow_override=True)
    library.impl("_ctc_loss_backward", _ctc_gradient, "Meta", allow_override=True)
