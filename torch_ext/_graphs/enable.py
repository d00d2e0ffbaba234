"""Registers the recorded ops and the kernels that record them."""

import threading

from torch.library import Library

from torch_ext._graphs import fx as _capture
from torch_ext._graphs.jit import differentiable, kernels, ops
from torch_ext._graphs.jit.local import LocalAnswers

_lock = threading.Lock()
_libraries: list[Library] = []  # A registration lasts as long as its Library.


def enable_tracing() -> None:
    """Lets torch's compilers, tracers and loaders handle every collective, on any backend.

    These are ``torch.compile``, ``torch.export``, ``make_fx``, ``torch.jit``, fvcore and mmengine.
    Creating a myext group calls this. Call it yourself with gloo or NCCL, or to load a file before the group
    exists. Further calls do nothing.

    >>> import torch, torch.distributed as dist, torch_ext
    >>> torch_ext.enable_tracing()
    >>> def total(x):
    ...     x = x.clone()
    ...     dist.all_reduce(x)
    ...     return x
    >>> with torch_ext.dry_run(world_size=4):
    ...     traced = torch.jit.trace(total, torch.zeros(2))
    ...     traced(torch.ones(2))
    tensor([4., 4.])
    """
    with _lock:
        if not _libraries:
            _libraries.extend([ops.define(), *kernels.register(), *differentiable.register()])
            _libraries.append(_capture.enable(dry_run_mode=LocalAnswers))
