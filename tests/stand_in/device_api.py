"""The services that myext takes from `torch.cuda` and NCCL, on the stand-in."""

import contextlib
import os
import uuid
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from tests.ranks import job_folder
from tests.stand_in.build import native
from torch_ext._backend import creator
from torch_ext._backend.device import DeviceApi

# A caching allocator hands out memory that the current stream may still be writing: here, with this byte.
LEFTOVER = 0x5A


class StandIn(DeviceApi):
    def allocate_shared(self, device, size):
        # The peers have opened the previous file by now.
        self._file = os.fdopen(os.memfd_create("device"), "rb")
        os.ftruncate(self._file.fileno(), size)
        ticket = f"{size} /proc/{os.getpid()}/fd/{self._file.fileno()}"
        memory = _map(device, ticket).fill_(LEFTOVER)
        return memory, ["", *[ticket] * (len(self.global_ranks) - 1)]

    def open_shared(self, device, ticket):
        return _map(device, ticket)

    def release_shared(self, ticket):
        pass  # The memory goes with its last mapping.

    def is_capturing(self, device):
        return native().is_capturing()


def _map(device, ticket):
    size, path = ticket.split()
    return native().device_view(torch.from_file(path, shared=True, size=int(size), dtype=torch.uint8), device)


@dataclass(frozen=True)
class Nccl:
    """An NCCL that myext has made: the C++ stand-in, and what it was made with."""

    backend: Any
    options: Any
    environment: dict[str, str]


_nccls = {}


def nccl_of(group=None, link=None):
    """The group's NCCL of all ranks, or that of a link: its sender and its receiver."""
    name = "default" if group in (None, dist.group.WORLD) else group.group_name
    return _nccls[name + ("/{}-to-{}".format(*link) if link else "")]


def _create_nccl(store, rank, size, options, device_id=None):
    folder = job_folder() / store.compare_set("links", "", uuid.uuid4().hex).decode()
    folder.mkdir(exist_ok=True)
    is_new_engine = getattr(dist, "ProcessGroupNCCL2", None) is _create_nccl
    if is_new_engine and device_id is None:
        index = options.global_ranks_in_group[rank] % torch.accelerator.device_count()
        device_id = torch.device(torch.accelerator.current_accelerator().type, index)
    assert is_new_engine or device_id is None, "the old engine takes no device"
    dumps = os.environ.get("TORCH_NCCL_DUMP_ON_TIMEOUT") != "0"
    sleep = timedelta(seconds=dumps * int(os.environ.get("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", 480)))
    backend = native().Nccl(str(folder), rank, size, options._timeout, device_id, sleep)
    backend.pools = {}
    backend.register_mem_pool = lambda pool, symm=False: backend.pools.update({pool: symm})
    backend.deregister_mem_pool = backend.pools.pop
    _nccls[options.group_name] = Nccl(backend, options, dict(os.environ))
    if is_new_engine and not options.lazy_init:
        backend.eager_connect_single_device(device_id)
    return backend


@contextlib.contextmanager
def new_engine():
    """Has ProcessGroupNCCL be that of torch 2.16."""
    with mock.patch.object(dist, "ProcessGroupNCCL2", _create_nccl, create=True):
        yield


def properties(uuid, bus):
    """What `torch.cuda.get_device_properties` says of a GPU's identity."""
    return SimpleNamespace(uuid=uuid, pci_domain_id=0, pci_bus_id=bus, pci_device_id=0)


def install(gpu):
    creator.DeviceApi = StandIn
    torch.cuda.get_device_properties = lambda device: properties(gpu, ord(gpu))
    dist.is_nccl_available = lambda: True
    _create_nccl.Options = native().NcclOptions
    dist.ProcessGroupNCCL = _create_nccl
