"""The options of torch's own backends."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

Options = torch._C._distributed_c10d.Backend.Options
Gloo: Any = getattr(dist, "ProcessGroupGloo", None)  # torch's stubs lack most of it.


def timeout_of(options: Any) -> timedelta:
    timeout: timedelta = options._timeout
    return timeout


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def gloo_options(devices: list[Any], timeout: timedelta, threads: int) -> Any:
    options = Gloo._Options()
    options._devices, options._timeout, options._threads = devices, timeout, threads
    return options
