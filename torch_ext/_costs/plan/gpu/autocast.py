"""CUDA's autocast. torch's own kernels for it would pass over tensors that C++ sees on the CPU.

The rules are those of ATen/autocast_mode.h.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.library import Library

from torch_ext._compat.dispatch import OpOverload, arguments_by_name, lookup_op, short_name, tree_map_only
from torch_ext._compat.tensors import tensors_in
from torch_ext._costs.plan import patching
from torch_ext._costs.plan.gpu.device import is_on_gpu

LOWER_PRECISION = frozenset(
    """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
    linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention
    """.split()  # noqa: SIM905
)
FLOAT32_RESULT = frozenset(
    "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum".split()  # noqa: SIM905
)
WIDEST = frozenset(
    """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
    """.split()  # noqa: SIM905
)
# All other ops that have a kernel for it run in float32, but for this one, whose kernel raises.
_REFUSED = "aten::binary_cross_entropy"

_KEY = DispatchKey.AutocastCUDA  # type: ignore[attr-defined]
_weights: dict[Tensor, Tensor] = {}


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64 and is_on_gpu(tensor)


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if tensor.dtype == dtype or not _is_eligible(tensor):
        return tensor
    is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf
    if not is_weight or tensor._is_view() or not torch.is_autocast_cache_enabled():
        return tensor.to(dtype)
    if tensor not in _weights:
        _weights[tensor] = tensor.to(dtype)
    return _weights[tensor]


def _run(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    name, lower = short_name(op), torch.get_autocast_dtype("cuda")
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_KEY)), torch._C.DisableTorchFunction():
        if name in FLOAT32_RESULT:
            named = arguments_by_name(op, args, kwargs)
            if named.get("dtype") is None and _is_eligible(args[0]):
                named["dtype"] = torch.float32
            return op(**named)
        dtype = lower if name in LOWER_PRECISION else torch.float32
        if name in WIDEST:
            tensors = filter(_is_eligible, tensors_in(args))
            dtype = torch.float32 if any(each.dtype == torch.float32 for each in tensors) else lower
        args, kwargs = tree_map_only(Tensor, functools.partial(_cast, dtype), (args, kwargs))
        return op(*args, **kwargs)


def _clear_cache(original: Callable) -> None:
    _weights.clear()
    original()


def install(library: Library) -> None:
    for name in torch._C._dispatch_get_registrations_for_dispatch_key(_KEY.name):
        if name.startswith("aten::") and name != _REFUSED:
            library.impl(name, functools.partial(_run, lookup_op(name)), _KEY.name, allow_override=True)
    patching.wrap({(torch, "clear_autocast_cache"): _clear_cache})


def enter_thread() -> None:
    """No tensor has the key, so all ops get it. torch masks it wherever autocast is off."""
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)
