"""Finds our backend behind a process group, without loading the C++ module."""

import sys
from typing import TYPE_CHECKING

import torch.distributed as dist

from torch_ext._compat.groups import backends_of

if TYPE_CHECKING:
    from torch_ext._C import Backend


def find_backend(group: object) -> "Backend | None":
    """The myext backend that serves a group, if one does."""
    native = sys.modules.get("torch_ext._C")
    if native is None or not isinstance(group, dist.ProcessGroup):
        return None
    for backend in backends_of(group):
        backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
        if isinstance(backend, native.Backend):
            return backend  # type: ignore[no-any-return]
    return None
