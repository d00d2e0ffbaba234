"""Mends the places where torch and other libraries go by a backend's name, and do not know ours."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from torch_ext._backend import BACKEND_NAME
from torch_ext._backend.lookup import find_backend
from torch_ext._compat.imports import when_imported
from torch_ext._compat.patch import Patch


def make_name_known() -> None:
    """Call it once."""
    Patch.wrapping(dist.ProcessGroup, "_get_backend_name", _name_for_sharded_tensors).apply()
    when_imported("ignite.distributed.comp_models.native", _patch_ignite)
    # From torch 2.15 any other group gets a second flight recorder, which costs as much as a small call.
    getattr(distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(BACKEND_NAME)


def _name_for_sharded_tensors(original: Callable[..., str], group: dist.ProcessGroup) -> str:
    """A ShardedTensor with no shard on this rank takes itself to be on a GPU, unless this says "gloo"."""
    name = original(group)
    is_cpu_job = name == "custom" and find_backend(group) and not torch.cuda.is_initialized()
    return "gloo" if is_cpu_job else name


def _patch_ignite(native: Any) -> None:
    """Under a name that it does not know, `auto_model` silently leaves the model out of DDP."""

    def backend(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        name = original(*args, **kwargs)
        return "gloo" if BACKEND_NAME in name else name

    Patch.wrapping(native._NativeDistModel, "backend", backend).apply()
