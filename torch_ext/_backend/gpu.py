"""The GPU services that torch offers only in Python, and the choice of route. The C++ router calls these."""

import base64
import contextlib
import json
import os
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torch_ext._compat import backends, cuda


@dataclass(frozen=True)
class Location:
    """Where a rank's GPU really is. Device indices say nothing, since each process may see other devices."""

    host: int
    gpu: str
    has_nccl: bool


def identify(properties: Any, host: int, rocm: bool) -> str:
    """A name that two ranks have alike exactly if they use one GPU."""
    if not rocm:
        return str(properties.uuid)
    # Some AMD GPUs have no unique id, and all report the same one.
    slot = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}"
    return f"{properties.uuid} at {slot} of host {host}"


def choose_route(locations: Sequence[Location], setting: str) -> str:
    """Returns "shared", "nccl" or "host"."""
    gpus = {location.gpu for location in locations}
    on_one_gpu = len(gpus) == 1 and len({location.host for location in locations}) == 1
    has_nccl = all(location.has_nccl for location in locations)
    if setting == "shared" and not on_one_gpu:
        raise ValueError("MYEXT_GPU_ROUTE=shared needs all ranks of the group on one GPU of one host")
    if setting == "nccl" and not has_nccl:
        raise ValueError("MYEXT_GPU_ROUTE=nccl needs a torch that was built with NCCL or RCCL on every rank")
    if setting != "auto":
        return setting
    if has_nccl and len(gpus) == len(locations):
        return "nccl"
    return "shared" if on_one_gpu else "host"


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@dataclass
class Platform:
    """One group's access to its GPU."""

    store: dist.Store
    name: str
    rank: int
    global_ranks: Sequence[int]
    host: int
    timeout: timedelta
    setting: str
    nccl_options: Any = None

    # A subclass can have the CPU stand in for a GPU, so that the routes run where there is none.
    cpu_is_gpu = False

    def find(self, device: torch.device) -> Location:
        gpu = identify(torch.cuda.get_device_properties(device), self.host, rocm=bool(torch.version.hip))
        return Location(self.host, gpu, dist.is_nccl_available())

    def locate(self, device: torch.device) -> str:
        return json.dumps(asdict(self.find(device)))

    def choose_route(self, locations: Sequence[str]) -> str:
        return choose_route([Location(**json.loads(location)) for location in locations], self.setting)

    def allocate_shared(self, device: torch.device, size: int) -> tuple[torch.Tensor | None, list[str]]:
        """Shares memory as torch.multiprocessing does. Each ticket holds one reference to it."""
        peers = len(self.global_ranks) - 1
        try:
            memory = torch.empty(size, dtype=torch.uint8, device=device)
            handles = [cuda.export_ipc_handle(memory) for _ in range(peers)]
        except RuntimeError:  # Out of memory, or an allocator that cannot share.
            return None, [""] * (1 + peers)
        return memory, ["", *(base64.b64encode(pickle.dumps(handle)).decode() for handle in handles)]

    def open_shared(self, device: torch.device, ticket: str) -> torch.Tensor | None:
        try:
            storage = cuda.open_ipc_handle(device, pickle.loads(base64.b64decode(ticket)))
        except RuntimeError:
            return None
        return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)

    def collect_shared(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.ipc_collect()

    def create_nccl(self) -> Any:
        nccl = dist.ProcessGroupNCCL
        options = self.nccl_options if isinstance(self.nccl_options, nccl.Options) else nccl.Options()
        backends.set_timeout(options, self.timeout)
        options.global_ranks_in_group = list(self.global_ranks)
        options.group_name = self.name  # type: ignore[assignment]
        # By default NCCL's watchdog ends the process on an error, after a minute's wait for a dump. We raise.
        variables = {
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": os.environ.get(
                "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "250"
            ),
        }
        with _environment(variables):
            return nccl(self.store, self.rank, len(self.global_ranks), options)

    def is_capturing(self, device: torch.device) -> bool:
        return torch.cuda.is_current_stream_capturing()
