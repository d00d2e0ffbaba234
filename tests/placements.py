"""Where the ranks of a test job and their tensors are."""

from dataclasses import dataclass

import pytest
import torch

from tests import stand_in
from torch_ext._backend import creator


@dataclass(frozen=True)
class Placement:
    name: str
    hosts: str
    """A letter for each rank, which names its pretend host."""
    cores: int | None = None
    """How many cores the backend believes it has, which selects its chunk sizes."""
    route: str | None = None
    """The route that the tensors must take; None for the CPU's."""
    gpus: str | None = None
    """A letter for each rank, which names the GPU that its stand-in device claims to be."""
    checks: str = "network"

    @property
    def size(self):
        return len(self.hosts)

    @property
    def cuda(self):
        return self.route is not None and self.gpus is None

    @property
    def rounds_once(self):
        """Whether floats are reduced in rank order and rounded once."""
        return len(set(self.hosts)) == 1 and self.route != "nccl"

    def environment(self, rank):
        variables = {
            "MYEXT_HOST_ID": self.hosts[rank],
            "MYEXT_CHECKS": self.checks,
            "MYEXT_GPU_ROUTE": self.route if self.cuda else "auto",
        }
        if self.cuda:  # NCCL accepts several ranks on one GPU if it believes them on different hosts.
            variables |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        return variables

    def prepare(self, rank):
        """Sets up a rank's process before it makes a group, and returns its device."""
        if self.cores:
            creator.usable_cores = lambda *_: self.cores
            torch.set_num_threads(max(1, self.cores // self.size))
        if self.gpus:
            return stand_in.install(self.gpus, rank)
        if not self.cuda:
            return torch.device("cpu")
        device = torch.device("cuda", rank % torch.cuda.device_count() if self.route == "nccl" else 0)
        torch.cuda.set_device(device)
        return device


SINGLE = Placement("1", "a", cores=1)
PAIR = Placement("2", "aa", cores=2)
TRIO = Placement("3", "aaa", cores=3)
CROWD = Placement("5-crowded", "aaaaa", cores=1)
THREADED = Placement("2-threaded", "aa", cores=4)
ONE_HOST = (SINGLE, PAIR, TRIO, CROWD)

TWO_HOSTS = Placement("hosts-aba", "aba", checks="host")
THREE_HOSTS = Placement("hosts-abcab", "abcab")
HOSTS = (TWO_HOSTS, THREE_HOSTS)

SHARED_PAIR = Placement("stand-in-shared-2", "aa", route="shared", gpus="00")
SHARED = Placement("stand-in-shared-3", "aaa", route="shared", gpus="000")
NCCL = Placement("stand-in-nccl-3", "aaa", route="nccl", gpus="012")
STAGED = Placement("stand-in-host-3", "aaa", route="host", gpus="001")
STAND_INS = (SHARED_PAIR, SHARED, NCCL, STAGED)

CUDA_SHARED = Placement("cuda-shared-2", "aa", route="shared")
CUDA_NCCL = Placement("cuda-nccl-2", "aa", route="nccl")
CUDA_STAGED = Placement("cuda-host-2", "aa", route="host")
CUDA = (CUDA_SHARED, Placement("cuda-shared-3", "aaa", route="shared"), CUDA_NCCL, CUDA_STAGED)

ROUTES = (SHARED, NCCL, STAGED, *CUDA)
EVERYWHERE = (*ONE_HOST, *HOSTS, *STAND_INS, *CUDA)
WITH_PEERS = tuple(placement for placement in EVERYWHERE if placement.size > 1)


def placed(*placements):
    """Runs a test once for each placement, which it gets as `placement`, or as a running `job`."""
    return pytest.mark.parametrize(
        "placement",
        [pytest.param(each, id=each.name, marks=[pytest.mark.gpu] * each.cuda) for each in placements],
    )
