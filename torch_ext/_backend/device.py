"""The GPU services that torch offers only in Python. The C++ transports call these."""

import base64
import contextlib
import copy
import logging
import os
import pickle
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torch_ext._backend import BACKEND_NAME
from torch_ext._compat import temporary

_creating = threading.Lock()  # Several threads make NCCLs, and there is one environment.


class Location(NamedTuple):
    """Where a rank's GPU really is. Device indices say nothing, since each process may see other devices."""

    gpu: str
    card: str
    """MIG slices are GPUs of their own, on one card."""
    has_nccl: bool


def disclaim_absent_gpus() -> None:
    """ShardedTensor and FSDP1 move data to any GPU type that a backend claims. Counting initialises none."""
    devices = dist.Backend.backend_capability[BACKEND_NAME]
    if "cuda" in devices and torch.cuda.device_count() == 0:
        devices.remove("cuda")


def _address(properties: Any, host: int) -> str:
    address = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}"
    return f"{address} of host {host}"


def identify(properties: Any, host: int, rocm: bool) -> str:
    """A name that two ranks have alike exactly if they use one GPU."""
    # Some AMD GPUs have no unique id, and all report the same one.
    return f"{properties.uuid} at {_address(properties, host)}" if rocm else str(properties.uuid)


def _nccl_variables() -> dict[str, str]:
    """What ProcessGroupNCCL is made with, so that it reports errors, and never ends or holds a process."""
    defaults = {
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250",  # It would wait a minute for a dump before it reports.
        "TORCH_NCCL_ENABLE_MONITORING": "0",  # After a timeout the monitor would end the process, in 480 s.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",  # Each of our links would give it.
    }
    # After a dump the monitor sleeps for this long, and destroying the group waits for it.
    if "TORCH_NCCL_DUMP_ON_TIMEOUT" in os.environ and "TORCH_NCCL_ENABLE_MONITORING" not in os.environ:
        defaults["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"] = "10"
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # Abort the communicator, and no more.
        "TORCH_NCCL_BLOCKING_WAIT": "0",  # It would have no watchdog, and so no timeout. We block instead.
    }


def _handle_in(ticket: str) -> Any:
    return pickle.loads(base64.b64decode(ticket))


@dataclass
class DeviceApi:
    """One group's access to its GPU: the Python half of csrc/transport/device.h."""

    store: dist.Store
    name: str
    rank: int
    global_ranks: Sequence[int]
    host: int
    timeout: timedelta
    nccl_options: Any = None

    def locate(self, device: torch.device) -> Location:
        properties = torch.cuda.get_device_properties(device)
        gpu = identify(properties, self.host, rocm=bool(torch.version.hip))
        # The partitions of an MI300 are cards of their own to RCCL. Their addresses differ in the PCI
        # function, which torch leaves out.
        card = gpu if torch.version.hip else _address(properties, self.host)
        return Location(gpu, card, dist.is_nccl_available())

    def allocate_shared(self, device: torch.device, size: int) -> tuple[torch.Tensor, list[str]]:
        """Shares memory as torch.multiprocessing does. Each ticket holds one reference to it."""
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        handles = [memory.untyped_storage()._share_cuda_()[1:] for _ in self.global_ranks[1:]]
        return memory, ["", *(base64.b64encode(pickle.dumps(handle)).decode() for handle in handles)]

    def open_shared(self, device: torch.device, ticket: str) -> torch.Tensor:
        storage = torch.UntypedStorage._new_shared_cuda(device.index, *_handle_in(ticket))
        return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)

    def release_shared(self, ticket: str) -> None:
        _memory, _size, _offset, counters, counter, *_event = _handle_in(ticket)
        torch.UntypedStorage._release_ipc_counter_cuda(counters, counter)

    def collect_shared(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.ipc_collect()

    def create_nccl(self, device: torch.device, ranks: Sequence[int], part: str) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        is_given = isinstance(self.nccl_options, nccl.Options)  # Other groups may have the same object.
        options = copy.deepcopy(self.nccl_options) if is_given else nccl.Options()
        options._timeout = self.timeout
        options.global_ranks_in_group = [self.global_ranks[rank] for rank in ranks]
        options.group_name = f"{self.name}/{part}" if part else self.name
        # torch 2.16's engine would connect in its constructor, on a GPU that it guesses from the rank.
        binding = [device] if nccl is getattr(dist, "ProcessGroupNCCL2", None) else []
        if hasattr(options, "lazy_init"):
            options.lazy_init = True
        # A connection of its own, because NCCL's wait for a rank blocks it, and may never end.
        store = self.store
        with contextlib.suppress(RuntimeError):  # A store that is written in Python has no clone.
            store = store.clone()  # type: ignore[attr-defined]
        with _creating, temporary.environment(_nccl_variables()):
            return nccl(dist.PrefixStore(part, store), ranks.index(self.rank), len(ranks), options, *binding)

    def is_capturing(self, device: torch.device) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def warn(self, message: str) -> None:
        logging.getLogger("torch_ext").warning(message)
