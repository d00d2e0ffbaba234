"""A torch device that stands in for a GPU, so that the GPU routes run their real code where there is none.

Its streams run late, and its allocator reuses what is freed, so a missing wait gives a wrong value.
"""

import contextlib
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.stand_in import device_api, device_module
from tests.stand_in.build import ensure_built, native
from tests.stand_in.device_api import nccl_of, new_engine, properties
from torch_ext._backend.register import BACKEND_NAME

__all__ = ["capturing", "ensure_built", "gate", "install", "nccl_of", "new_engine", "properties", "stalled"]

_TYPE = "standin"


def install(gpus, rank):
    """Gives this process the device, and returns it. `gpus` names each rank's GPU with a letter."""
    torch.utils.rename_privateuse1_backend(_TYPE)
    torch._register_device_module(_TYPE, device_module)
    native().seed(1000 * rank)
    dist.Backend.backend_capability[BACKEND_NAME].append(_TYPE)
    device_api.install(gpus[rank])
    device = torch.device(_TYPE, 1)  # Not the one that a new thread starts on.
    device_module.set_device(device)
    return device


@contextlib.contextmanager
def stalled():
    """Has the work that any stream gets run only once this process waits for it, or after a long while."""
    native().set_stall(timedelta(milliseconds=50))
    try:
        yield
    finally:
        native().set_stall(timedelta())


@contextlib.contextmanager
def gate():
    """Holds up the work that the current stream gets from now on, until the block ends."""
    closed = native().Gate()
    try:
        yield
    finally:
        closed.open()


@contextlib.contextmanager
def capturing():
    """Has all streams claim to be captured in a graph. They run all the same."""
    native().set_capturing(True)
    try:
        yield
    finally:
        native().set_capturing(False)
