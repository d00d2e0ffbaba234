"""`torch.cuda` and `torch.accelerator`, for a GPU like an A100."""

import os
import sys
import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.cuda.nccl
from torch._dynamo import guards, utils
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.optim import optimizer
from torch.utils import _foreach_utils

from torch_ext._compat import temporary
from torch_ext._compat.dispatch import outside_all_modes
from torch_ext._compat.patch import Hooks
from torch_ext._costs.plan import patching
from torch_ext._costs.plan.gpu.device import Current, cuda
from torch_ext._costs.plan.memory import Memory
from torch_ext._costs.pretend.fakes import FakeTensor

USUAL_MEMORY = 80 << 30


class Event(torch.cpu.Event):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def elapsed_time(self, end: "Event") -> float:
        return 1.0  # Programs divide by it.


class Stream(torch.cpu.Stream):
    """The timeline follows torch's CPU streams, and so these too."""

    cuda_stream = stream_id = priority = 0
    device = property(lambda _: cuda())
    device_index = property(lambda _: cuda().index)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._contexts: list[Any] = []

    def __enter__(self) -> "Stream":
        self._contexts.append(torch.cpu.stream(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._contexts.pop().__exit__(*exception)

    def record_event(self, event: Event | None = None) -> Any:
        (event := event or Event()).record(self)
        return event

    def synchronize(self) -> None:
        torch.cpu.current_stream().wait_stream(self)

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False


def _set_device(device: Any) -> None:
    index = device if isinstance(device, int) else torch.device(device).index
    if index is not None and index >= torch.cuda.device_count():
        raise RuntimeError(
            f"myext: there is no GPU {index}, since a host of this plan has {torch.cuda.device_count()}"
        )
    Current.index = index if index is not None and index >= 0 else Current.index


def _set_stream(stream: Stream) -> None:
    torch.cpu._current_stream = stream


def _random_state(*args: Any, **kwargs: Any) -> torch.Tensor:
    with outside_all_modes():
        return torch.zeros(16, dtype=torch.uint8)  # A seed and an offset.


def _is_capturing() -> bool:
    """SyncBatchNorm then keeps the statistics of ranks without samples, rather than look for them."""
    return sys._getframe(3).f_globals["__name__"] == "torch.nn.modules._functions"


def _profile_the_cpu(original: Callable, *args: Any, **kwargs: Any) -> None:
    devices = ("use_device", "use_cuda", "use_cpu")
    original(*args, **{key: each for key, each in kwargs.items() if key not in devices})


def _as_cuda_build(original: Callable, *args: Any, **kwargs: Any) -> Any:
    """Not for good, since libraries would then load their CUDA binaries."""
    with temporary.attribute(torch.version, "cuda", torch.version.cuda or "12.8"):
        return original(*args, **kwargs)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def hide_real_gpus() -> None:
    """From the driver alone: `os.environ` stays as the program expects it."""
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        os.putenv(name, "")
    getattr(torch._C, "_cuda_getDeviceCount", _nothing)()  # It counts once, before a program can set them.


def install(count: int, total_bytes: int, memory: Callable[[], Memory]) -> None:
    properties = SimpleNamespace(
        name="myext pretend GPU", major=8, minor=0, total_memory=total_bytes, multi_processor_count=108,
        max_threads_per_multi_processor=2048, warp_size=32, gcnArchName="", uuid=uuid.UUID(int=0),
        is_integrated=0, is_multi_gpu_board=0, L2_cache_size=40 << 20, clock_rate=1_410_000,
        memory_clock_rate=1_593_000, memory_bus_width=5120, shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=163 << 10, shared_memory_per_multiprocessor=164 << 10,
        max_threads_per_block=1024, regs_per_multiprocessor=1 << 16, xcc_count=None,
        pci_domain_id=0, pci_bus_id=0, pci_device_id=0,
    )  # fmt: skip

    def statistics(*args: Any, **kwargs: Any) -> dict[str, int]:
        now = {"current": memory().gpu_bytes, "peak": memory().most_gpu_bytes, "allocated": 0, "freed": 0}
        kinds = ("allocated", "reserved", "active", "requested")
        sizes = {f"{kind}_bytes.all.{name}": size for kind in kinds for name, size in now.items()}
        return sizes | {"num_alloc_retries": 0, "num_ooms": 0}

    def reset_peak(*args: Any, **kwargs: Any) -> None:
        memory().most_gpu_bytes = memory().gpu_bytes

    def free_and_total(*args: Any, **kwargs: Any) -> tuple[int, int]:
        return max(0, total_bytes - memory().gpu_bytes), total_bytes

    def index(*args: Any, **kwargs: Any) -> int:
        return cuda().index

    shared: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("is_available", "is_initialized"), _always(True)),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), index),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), _set_device),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), free_and_total),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), reset_peak),
        **dict.fromkeys(
            (
                *("init", "_lazy_init", "_lazy_call", "synchronize", "empty_cache", "empty_host_cache"),
                *("ipc_collect", "reset_accumulated_memory_stats", "set_per_process_memory_fraction"),
                *("set_rng_state", "set_sync_debug_mode"),
            ),
            _nothing,
        ),
        **dict.fromkeys(("initial_seed", "utilization"), _always(0)),
        "device_count": _always(count),
        "current_accelerator": _always(torch.device("cuda")),
        "get_device_properties": _always(properties),
        "is_bf16_supported": _always(True),
        "memory_stats": statistics,
        "memory_summary": lambda *_, **__: f"{memory().gpu_bytes} bytes on a pretend GPU",
        "get_rng_state": _random_state,
        "current_stream": lambda *_, **__: torch.cpu.current_stream(),
        "default_stream": _always(default := Stream()),
        "set_stream": _set_stream,
        "stream": torch.cpu.stream,
        "is_current_stream_capturing": _is_capturing,
    }
    others: Hooks = {
        **{(torch.cuda, name): index for name in ("_exchange_device", "_maybe_exchange_device")},
        **{(torch._C, f"_accelerator_{name}Device"): index for name in ("exchange", "maybeExchange")},
        **{(torch.cuda.profiler, name): _nothing for name in ("start", "stop")},
        **{
            (torch.cuda.nvtx, name): _nothing
            for name in ("range_push", "range_pop", "range_start", "range_end", "mark")
        },
        **{(module, "get_current_stream"): shared["current_stream"] for module in (guards, utils)},
        (torch.cuda.memory, "_record_memory_history"): _nothing,
        (torch.cuda.memory, "_dump_snapshot"): _nothing,
        (_fsdp_collectives, "record_grad_output_stream"): _nothing,
        (torch.cuda.nccl, "version"): _always((2, 27, 0)),
        (torch._C, "_get_accelerator"): _always(torch.device("cuda")),
        (torch._C, "_cuda_clearCublasWorkspaces"): _nothing,
        (torch._C, "_ensureCUDADeviceGuardSet"): _nothing,
        # Recurrent layers would hand it their weights.
        (vars(torch.backends.cudnn)["m"], "is_acceptable"): _always(False),
        (torch.distributed, "is_nccl_available"): _always(True),
    }
    others |= {
        (owner, name): each for owner in (torch.cuda, torch.accelerator) for name, each in shared.items()
    }
    patching.wrap({key: lambda _, *a, _each=each, **k: _each(*a, **k) for key, each in others.items()})
    patching.wrap({(torch.autograd.profiler.profile, "__init__"): _profile_the_cpu})
    patching.wrap({(torch.nn.parallel.DistributedDataParallel, "_check_comm_hook"): _as_cuda_build})
    for owner in (torch, torch.cuda, torch.cuda.streams):
        patching.replace(owner, "Stream", Stream)
        patching.replace(owner, "Event", Event)
    patching.replace(torch.cuda, "StreamContext", torch.cpu.StreamContext)
    _set_stream(default)
    torch.get_device_module.cache_clear()
    for module in (optimizer, _foreach_utils):  # They pick the foreach kernels only for classes they know.
        module._foreach_supported_types.append(FakeTensor)
