"""The ops for which a GPU runs other kernels than a CPU, and so saves other tensors for backward.

They are chosen above autograd, by the conditions in ATen's sdp_utils.cpp, attention.cpp, Dropout.cpp and
layer_norm.cpp. Each returns NotImplemented where the GPU does as the CPU.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, _meta_registrations
from torch._C import DispatchKey
from torch.library import Library

from torch_ext._costs.counter.torch_ops import grouped_product_without_values
from torch_ext._costs.plan import patching
from torch_ext._costs.plan.gpu.device import GPU, is_on_gpu
from torch_ext._costs.pretend.fakes import FakeTensor

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8
_LARGEST_FLASH_HEAD = 256


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not query.dtype == key.dtype == value.dtype or (is_causal and attn_mask is not None):
        return NotImplemented  # For torch's error.
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -torch.inf))
    tensors, head, enabled = (query, key, value), query.size(-1), torch.backends.cuda
    is_dense = all(each.dim() == 4 and each.numel() and each.stride(-1) == 1 for each in tensors)
    if is_dense and len(query) == len(key) == len(value) and key.size(1) == value.size(1):
        has_equal_heads = query.size(1) == key.size(1)
        if (
            (enabled.flash_sdp_enabled() or enabled.cudnn_sdp_enabled())
            and query.dtype in _HALVES
            and attn_mask is None
            and head == key.size(-1) == value.size(-1) <= _LARGEST_FLASH_HEAD
            and (has_equal_heads or enable_gqa)
            and not (is_causal and query.size(2) != key.size(2))
        ):
            padded = [F.pad(each, (0, -head % _ALIGNMENT)) if head % _ALIGNMENT else each for each in tensors]
            output = _aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
            return output[..., :head] if head % _ALIGNMENT else output
        if (
            enabled.mem_efficient_sdp_enabled()
            and query.dtype in (*_HALVES, torch.float32)
            and has_equal_heads
            and all(each.size(-1) * each.itemsize % 16 == 0 for each in tensors)
        ):
            bias = (
                attn_mask if attn_mask is None else _aligned(attn_mask).expand(*query.shape[:3], key.size(2))
            )
            has_backward = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
            return _aten._scaled_dot_product_efficient_attention(
                *tensors, bias, has_backward, dropout_p, is_causal, scale=scale
            )[0]
    return _aten._scaled_dot_product_attention_math(
        *tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _aligned(mask: Tensor) -> Tensor:
    if mask.stride(-1) == 1 and all(stride % _ALIGNMENT == 0 for stride in mask.stride()[:-1]):
        return mask
    return F.pad(mask, (0, _ALIGNMENT - mask.size(-1) % _ALIGNMENT))[..., : mask.size(-1)]


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """It saves a byte for each element, where the CPU saves a float."""
    return (
        _aten.native_dropout(input, p, train)[0] if train and 0 < p < 1 and input.numel() else NotImplemented
    )


def _rms_norm(input: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: Any = None) -> Tensor:
    if weight is not None and weight.dtype != input.dtype:
        return _plain_rms_norm(input, shape, weight, eps)
    return _aten._fused_rms_norm(input.contiguous(), shape, weight, eps)[0]


def _plain_rms_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: Any = None
) -> Any:
    return _composite(_aten._fused_rms_norm.default, input, shape, weight, eps)[0]


def _softmax(fused: Any, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """From float16 it needs no copy in float32."""
    return (
        fused(input, dim, True) if (input.dtype, dtype) == (torch.float16, torch.float32) else NotImplemented
    )


_ON_GPU: dict[Any, Callable[..., Any]] = {
    _aten.scaled_dot_product_attention.default: _attention,
    _aten.dropout.default: _dropout,
    _aten.rms_norm.default: _rms_norm,
    _aten.softmax.int: functools.partial(_softmax, _aten._softmax),
    _aten.log_softmax.int: functools.partial(_softmax, _aten._log_softmax),
}


def _composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _choose(op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        result = _ON_GPU[op](*args, **kwargs) if is_on_gpu(args[0]) else NotImplemented
        if result is not NotImplemented:
            return result
        # torch's would now reach the fused op, which has a kernel for the CPU here.
        return (
            _plain_rms_norm(*args, **kwargs) if _ON_GPU[op] is _rms_norm else _composite(op, *args, **kwargs)
        )


def kernel_for(op: Any) -> Callable[..., Any] | None:
    """For inference_mode, in which these ops pass autograd by and reach the rank whole."""
    if op is _aten.to.dtype_layout:  # It passes for a view, but may copy.
        return functools.partial(_composite, op)
    return functools.partial(_choose, op) if op in _ON_GPU else None


def _per_channel(input: Tensor) -> Tensor:
    return input.new_empty(input.size(1), dtype=torch.promote_types(input.dtype, torch.float32))


def _batch_norm_sums(
    gradient: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple:
    statistics, *of_weights = wanted
    return tuple(_per_channel(input) if each else None for each in (statistics, statistics, *of_weights))


_SHAPES: dict[str, Callable[..., Any]] = {
    "_grouped_mm": grouped_product_without_values,
    # SyncBatchNorm's ops exist only for GPUs.
    "batch_norm_stats": lambda input, eps: (_per_channel(input), _per_channel(input)),
    "batch_norm_gather_stats_with_counts": lambda input, *_: (_per_channel(input), _per_channel(input)),
    "batch_norm_elemt": lambda input, *_: torch.empty_like(input),
    "batch_norm_backward_reduce": _batch_norm_sums,
    "batch_norm_backward_elemt": lambda gradient, input, *_: torch.empty_like(input),
}


def _device_hint(original: Callable, tensor: Any, *args: Any, **kwargs: Any) -> str:
    """torch's meta kernels ask it whose shapes and checks to apply."""
    is_gpus = isinstance(tensor, FakeTensor) and tensor.fake_device == GPU
    return "cuda" if is_gpus else original(tensor, *args, **kwargs)


def install(library: Library) -> None:
    patching.wrap({(_meta_registrations, "device_hint"): _device_hint})
    for op in _ON_GPU:
        library.impl(op, kernel_for(op), "AutogradCPU", allow_override=True)
    # With a kernel of its own the op gets the GPU's formula for its gradient, which saves `input` and `rstd`.
    fused = _aten._fused_rms_norm.default
    library.impl(fused, functools.partial(_composite, fused), "CPU", allow_override=True)
    for name, shapes in _SHAPES.items():
        library.impl(name, shapes, "Meta", allow_override=True)
    for optimizer in ("sgd", "adagrad", "adam", "adamw"):  # They work in place, and torch has only some.
        packet = getattr(_aten, f"_fused_{optimizer}_")
        for overload in packet.overloads():
            library.impl(getattr(packet, overload), lambda *_, **__: None, "Meta", allow_override=True)
