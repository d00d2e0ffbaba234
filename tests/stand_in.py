"""Has the CPU stand in for a GPU, so that the GPU routes run their real code where there is none."""

import os

import torch

from torch_ext._backend import creator
from torch_ext._backend.gpu import Location, Platform

_INNER = " as NCCL"


class StandIn(Platform):
    gpus = ""  # A letter for each global rank, which names its GPU.
    has_nccl = True
    capturing = False

    @property
    def cpu_is_gpu(self):
        return not self.name.endswith(_INNER)

    def find(self, device):
        return Location(self.host, self.gpus[self.global_ranks[self.rank]], self.has_nccl)

    def allocate_shared(self, device, size):
        # The peers have opened the previous file by now.
        self._file = os.fdopen(os.memfd_create("device"), "rb")
        os.ftruncate(self._file.fileno(), size)
        ticket = f"{size} /proc/{os.getpid()}/fd/{self._file.fileno()}"
        return _map(ticket), ["", *[ticket] * (len(self.global_ranks) - 1)]

    def open_shared(self, device, ticket):
        return _map(ticket)

    def create_nccl(self):
        name = self.name + _INNER
        return creator.create_group(self.store, name, self.rank, self.global_ranks, self.timeout)

    def is_capturing(self, device):
        return self.capturing


def _map(ticket):
    size, path = ticket.split()
    return torch.from_file(path, shared=True, size=int(size), dtype=torch.uint8)


def install(gpus):
    """Applies to the groups that this process makes from now on."""
    StandIn.gpus = gpus
    creator.Platform = StandIn
