"""The services that myext takes from `torch.cuda` and NCCL, on the stand-in."""

import copy
import os
import uuid
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from tests.ranks import job_folder
from tests.stand_in.build import native
from torch_ext._backend import creator
from torch_ext._backend.device import DeviceApi, Location


class StandIn(DeviceApi):
    gpu = ""
    has_nccl = True

    def locate(self, device):
        return Location(self.gpu, f"{self.gpu} of host {self.host}", self.has_nccl)

    def allocate_shared(self, device, size):
        # The peers have opened the previous file by now.
        self._file = os.fdopen(os.memfd_create("device"), "rb")
        os.ftruncate(self._file.fileno(), size)
        ticket = f"{size} /proc/{os.getpid()}/fd/{self._file.fileno()}"
        memory = _map(device, ticket)
        memory[: 2**20].fill_(0x5A)  # A caching allocator hands out memory that the stream still writes.
        return memory, ["", *[ticket] * (len(self.global_ranks) - 1)]

    def open_shared(self, device, ticket):
        return _map(device, ticket)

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


def nccl_of(group=None):
    return _nccls[group.group_name if group else "default"]


def _create_nccl(store, rank, size, options):
    folder = job_folder() / store.compare_set("links", "", uuid.uuid4().hex).decode()
    folder.mkdir(exist_ok=True)
    backend = native().Nccl(str(folder), rank, size, options._timeout)
    _nccls[options.group_name] = Nccl(backend, copy.deepcopy(options), dict(os.environ))
    return backend


def install(gpu):
    StandIn.gpu = gpu
    creator.DeviceApi = StandIn
    _create_nccl.Options = native().NcclOptions
    dist.ProcessGroupNCCL = _create_nccl
