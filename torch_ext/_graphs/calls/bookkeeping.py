"""Where torch.distributed computes with tensors of ranks, sizes and pickles, whose values it reads."""

from collections.abc import Iterable
from types import FrameType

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


def is_bookkeeping(stack: Iterable[FrameType], *, names_device: bool) -> bool:
    for frame in stack:
        place = (frame.f_globals.get("__name__"), frame.f_code.co_name)
        if place[0] in _MODULES or place in _FUNCTIONS or (place == _BACKWARD and not names_device):
            return True
    return False
