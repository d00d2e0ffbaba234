"""Where torch.distributed computes with tensors of ranks, sizes and pickles, whose values it reads."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_ext._compat.tensors import has_values, tensors_in
from torch_ext._graphs.calls.callers import frames, object_collective

_MODULES = {"torch.distributed.device_mesh", "torch.distributed._mesh_layout"}
_FUNCTIONS = {
    ("torch.distributed.utils", "_verify_param_shape_across_processes"),
    ("torch.nn.parallel.distributed", "_ddp_init_helper"),
    ("torch.nn.parallel.distributed", "_pre_forward"),  # Agrees on new buckets.
    ("torch.nn.parallel.distributed", "_set_static_graph"),
    ("torch.distributed.fsdp._fully_shard._fsdp_init", "_get_post_forward_mesh_info"),
    ("torch.distributed.tensor.placement_types", "local_shard_size_and_offset"),
    ("torch.distributed.tensor._utils", "_compute_local_shape_and_global_offset"),
}
# DDP's reducer notes there which parameters were used, in a tensor that it made earlier.
_BACKWARD = ("torch.autograd.graph", "_engine_run_backward")
_CPU = torch.device("cpu")


def needs_values(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether torch is working out ranks or sizes for a meta or fake model, in tensors that it will read."""
    tensors = list(tensors_in(args, kwargs))
    dtypes = [kwargs["dtype"]] if kwargs.get("dtype") else [tensor.dtype for tensor in tensors]
    is_integral = not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    if not is_integral or not all(map(has_values, tensors)):
        return False
    for frame in frames():
        place = (frame.f_globals.get("__name__"), frame.f_code.co_name)
        if place[0] in _MODULES or place in _FUNCTIONS or (place == _BACKWARD and "device" not in kwargs):
            return True
    return object_collective() is not None


def on_cpu(kwargs: dict[str, Any]) -> dict[str, Any]:
    return kwargs | {"device": _CPU} if "device" in kwargs else kwargs
