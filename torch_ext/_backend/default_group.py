"""A default process group for code that needs one but was not launched as a job."""

import os
import threading

import torch.distributed as dist

from torch_ext._backend.register import register
from torch_ext._compat.groups import default_group

_lock = threading.Lock()


def ensure_process_group() -> dist.ProcessGroup:
    """Returns the default process group, and first creates it if there is none.

    An existing group is kept, whatever its backend. Under torchrun the process joins that job with myext.
    Otherwise it gets a myext group of one rank, which needs no port, file or environment variable.

    >>> import torch, torch.distributed as dist, torch_ext
    >>> torch_ext.ensure_process_group().size()
    1
    >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    >>> dist.destroy_process_group()
    """
    with _lock:
        if not dist.is_initialized():
            register()
            if was_launched():
                dist.init_process_group("myext")
            else:
                dist.init_process_group("myext", store=dist.HashStore(), rank=0, world_size=1)
        return default_group()


def was_launched() -> bool:
    # One of several ranks must never carry on alone: if a variable is missing, torch's error names it.
    has_peers = os.environ.get("WORLD_SIZE", "1") not in ("", "1") and "RANK" in os.environ
    return has_peers or all(
        name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    )
