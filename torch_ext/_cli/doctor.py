"""``python -m torch_ext doctor``: describes the installation and the job, then tries a few collectives."""

import contextlib
import importlib.metadata
import os
import platform
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.multiprocessing

from torch_ext import __version__
from torch_ext._backend import BACKEND_NAME
from torch_ext._backend.build import loader
from torch_ext._backend.default_group import was_launched
from torch_ext._backend.device import identify
from torch_ext._backend.inspection import GroupInfo, group_info
from torch_ext._backend.network import ucx
from torch_ext._backend.register import register
from torch_ext._backend.settings import Settings
from torch_ext._compat import patch_table
from torch_ext._text import grouped, spell

T = TypeVar("T")

_TIMEOUT = timedelta(minutes=2)  # Another host may still be compiling the module.
_OWN_RANKS = 2
_LENGTHS = (3, 1 << 20)  # Small and large tensors take different paths.
_ROUTES = {
    "shared": "a buffer on the GPU that the ranks share",
    "nccl": "NCCL, or RCCL on ROCm",
    "host": "through host memory",
}
_ENGINES = {"gloo": "Gloo", "ucx": "UCX"}

_SETTING_CURE = "Unset the variable, or give it the same valid value on every rank."
_JOIN_CURE = (
    "Start every rank with torchrun and the same version of torch_ext. Across hosts, check that MASTER_ADDR "
    "can be reached, and set GLOO_SOCKET_IFNAME to the network interface that connects them."
)
_CPU_CURE = (
    "If a rank died or timed out, see its output and the network. Otherwise delete the build named above, "
    "run `python -m torch_ext build`, and report a bug with this output if that does not help."
)
_GPU_CURE = (
    "Check that torch can use each GPU, and unset MYEXT_GPU_ROUTE. NCCL_DEBUG=INFO explains NCCL's failures, "
    "and MYEXT_GPU_ROUTE=host avoids both NCCL and shared GPU memory."
)


class _Problem(Exception):
    def __init__(self, what: str, cure: str) -> None:
        super().__init__(f"problem: {what}\ncure: {cure}\n")

    def show(self) -> None:
        sys.stderr.write(str(self))  # One write, so that the ranks' lines do not mix.


@dataclass(frozen=True)
class _RankInfo:
    """What one rank tells the others about itself."""

    machine: str
    host_id: str
    torch: str
    gpu: str | None
    network_devices: tuple[str, ...]


def main() -> int:
    """Examines the job that this process is a rank of, or else a small one of its own. Returns the status."""
    if was_launched():
        return _status_of(_describe_installation) or _status_of(_examine_job)
    os.environ.pop("RANK", None)
    return _status_of(_describe_installation) or _status_of(_check_settings) or _examine_own_job()


def _status_of(examine: Callable[[], None]) -> int:
    try:
        examine()
    except _Problem as problem:
        problem.show()
        return 1
    return 0


@contextlib.contextmanager
def _attempt(task: str, cure: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, OSError) as error:
        is_about_setting = cure is _JOIN_CURE and "MYEXT_" in str(error)
        raise _Problem(f"could not {task}: {error}", _SETTING_CURE if is_about_setting else cure) from error


def _say(label: str, text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"{label:<13} {text}", flush=True)


def _check_settings() -> None:
    with _attempt("read the settings", _SETTING_CURE):
        Settings.from_environment()


def _examine_own_job() -> int:
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_run_own_rank, (f"file://{folder}/store",), nprocs=_OWN_RANKS)
        except torch.multiprocessing.ProcessExitedException as error:
            if error.signal_name:  # Otherwise the rank has said why.
                _Problem(str(error), _CPU_CURE).show()
            return 1
    return 0


def _run_own_rank(rank: int, init_method: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    register()
    sys.exit(_status_of(lambda: _examine_job(init_method=init_method, rank=rank, world_size=_OWN_RANKS)))


def _describe_installation() -> None:
    _say("torch_ext", __version__)
    _say("torch", f"{torch.__version__} ({_gpu_support()})")
    _say("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("MYEXT_")]
    _say("settings", " ".join(settings) or "defaults")
    try:
        build = loader.build_in_use()  # A BuildError holds its own cure.
    except ImportError as error:
        cure = f"Delete {error.path or 'that file'} and run `python -m torch_ext build`."
        raise _Problem(f"could not load the C++ module: {error}", cure) from error
    _say("build", f"{build.kind}, {build.path}")
    _say("vector width", loader.load().vector_width())
    try:
        library = ucx.find_library()
        _say("UCX", f"{ucx.spell(library.version)}, {library.path}")
    except OSError as error:
        _say("UCX", f"none, so hosts talk through Gloo. {error}")
    for row in patch_table.TABLE:
        _say("patches", f"{row.when}: {row.what}. {row.why}".replace("`", ""))
    unregistered = "so `import torch` does not register myext"
    if not importlib.metadata.entry_points(group="torch.backends", name=BACKEND_NAME):
        _say("warning", f"torch_ext is not installed, {unregistered}. Install it with pip.")
    elif os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        _say("warning", f"TORCH_DEVICE_BACKEND_AUTOLOAD is off, {unregistered}. Call torch_ext.register().")


def _gpu_support() -> str:
    if not (torch.version.hip or torch.version.cuda):
        return "CPU only"
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    if not dist.is_nccl_available():
        return f"{toolkit}, no NCCL"
    return f"{toolkit}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"


def _examine_job(**rendezvous: Any) -> None:
    with _attempt("form the job", _JOIN_CURE):
        dist.init_process_group(BACKEND_NAME, timeout=_TIMEOUT, **rendezvous)
    try:
        with _attempt("open a GPU", _GPU_CURE):
            mine = _describe_rank()
        with _attempt("exchange data", _CPU_CURE):
            peers = _from_all_ranks(mine)
        _describe_job(peers, group_info())
        _check_collectives(torch.device("cpu"), _CPU_CURE)
        if all(peer.gpu for peer in peers):
            _check_collectives(torch.device("cuda", torch.cuda.current_device()), _GPU_CURE)
        route = group_info().gpu_route
        _say("GPU route", f"{route} ({_ROUTES[route]})" if route else "none, as not every rank has a GPU")
        _say("result", "all checks passed")
    finally:
        dist.destroy_process_group()


def _describe_rank() -> _RankInfo:
    """It first picks this rank's GPU, as a training script would."""
    settings, gpu = Settings.from_environment(), None
    if torch.cuda.is_available():
        local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
        index = 0 if settings.gpu_route == "shared" else local_rank % torch.cuda.device_count()
        torch.cuda.set_device(index)
        properties = torch.cuda.get_device_properties(index)
        host = next(number for number, host in enumerate(group_info().hosts) if dist.get_rank() in host.ranks)
        gpu = f"{properties.name} ({identify(properties, host, rocm=bool(torch.version.hip))})"
    network = group_info().network
    devices = network.devices if network else ()
    return _RankInfo(socket.gethostname(), settings.host_id.casefold(), str(torch.__version__), gpu, devices)


def _from_all_ranks(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _ranks_by(values: Sequence[T]) -> dict[T, list[int]]:
    return grouped((value, rank) for rank, value in enumerate(values))


def _describe_job(peers: Sequence[_RankInfo], info: GroupInfo) -> None:
    for host in info.hosts:
        _say("host", f"{host.name}: {spell(host.ranks)}")
    for gpu, ranks in _ranks_by([peer.gpu for peer in peers]).items():
        _say("GPU", f"{gpu or 'none'}: {spell(ranks)}")
    between_hosts = f" inside a host, {_ENGINES[info.network.engine]} between hosts" if info.network else ""
    _say("CPU route", f"shared memory{between_hosts}")
    for devices, ranks in _ranks_by([peer.network_devices for peer in peers]).items():
        if devices:
            _say("network", f"{', '.join(devices)}: {spell(ranks)}")
    if replaced := Settings.from_environment().replace:
        _say("serves", f"the groups that programs ask of {' and '.join(replaced)}")

    for (machine, _host_id), ranks in _ranks_by([(peer.machine, peer.host_id) for peer in peers]).items():
        if not any(set(ranks) <= set(host.ranks) for host in info.hosts):
            _say(
                "warning",
                f"{spell(ranks)} all call their host {machine}, but do not all share memory. "
                "If it is one machine, run them as one user in one network namespace.",
            )
    versions = _ranks_by([peer.torch for peer in peers])
    if len(versions) > 1:
        found = "; ".join(f"{version} on {spell(ranks)}" for version, ranks in versions.items())
        _say("warning", f"torch differs: {found}. Install the same version everywhere.")


def _check_collectives(device: torch.device, cure: str) -> None:
    with _attempt(f"run collectives on {device}", cure):
        verdicts = [verdict for length in _LENGTHS for verdict in _try_collectives(device, length)]
        wrong = _from_all_ranks([name for name, is_right in verdicts if not is_right])
    names = dict.fromkeys(name for name, _ in verdicts)
    for name in names:
        if ranks := [rank for rank, of_rank in enumerate(wrong) if name in of_rank]:
            raise _Problem(f"{name} of {device.type} tensors gave a wrong result on {spell(ranks)}", cure)
    _say(f"{device.type} checks", f"ok: {', '.join(names)}")


def _try_collectives(device: torch.device, length: int) -> Iterator[tuple[str, bool]]:
    """Yields each collective's name, and whether this rank got the right result."""
    rank, size = dist.get_rank(), dist.get_world_size()
    ramp = torch.arange(max(1, length // size), device=device).remainder(251).float()  # Sums stay exact.
    of_rank = [ramp + peer for peer in range(size)]

    tensor = of_rank[rank].clone()
    dist.all_reduce(tensor)
    yield "all_reduce", torch.equal(tensor, torch.stack(of_rank).sum(0))

    tensor = of_rank[rank].clone()
    dist.broadcast(tensor, src=size - 1, async_op=True).wait()
    yield "broadcast", torch.equal(tensor, of_rank[-1])

    parts = [torch.zeros_like(ramp) for _ in range(size)]
    dist.all_gather(parts, of_rank[rank])
    yield "all_gather", all(map(torch.equal, parts, of_rank))

    dist.reduce_scatter(tensor, of_rank)
    yield "reduce_scatter", torch.equal(tensor, of_rank[rank] * size)

    dist.all_to_all(parts, [part + rank * size for part in of_rank])
    yield "all_to_all", all(torch.equal(parts[peer], of_rank[rank] + peer * size) for peer in range(size))

    if size > 1:
        send = dist.P2POp(dist.isend, of_rank[rank], (rank + 1) % size)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, tensor, (rank - 1) % size)]):
            work.wait()
        yield "send/recv", torch.equal(tensor, of_rank[rank - 1])
