"""Makes the backend of one process group: rendezvous, shared memory, and an engine between hosts."""

import copyreg
import functools
import importlib
import logging
import os
import pickle
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from torch_ext import __version__
from torch_ext._backend import monitor, replacement
from torch_ext._backend.bootstrap.channel import BootstrapChannel, GroupSpec
from torch_ext._backend.bootstrap.rendezvous import Bootstrap
from torch_ext._backend.build import loader
from torch_ext._backend.by_name import make_name_known
from torch_ext._backend.cores import cpu_quota, usable_cores
from torch_ext._backend.device import DeviceApi
from torch_ext._backend.lifetime import wind_down_at_exit
from torch_ext._backend.liveness import launcher, lifeline, stores
from torch_ext._backend.lookup import find_backend
from torch_ext._backend.network.choice import connect_hosts
from torch_ext._backend.settings import CHECKS, Settings
from torch_ext._compat.patch import Patch
from torch_ext._text import spell

if TYPE_CHECKING:
    from torch_ext._C import Backend, ControlBlock, NetworkEngine

_Options = torch._C._distributed_c10d.Backend.Options


class _Load(NamedTuple):
    """How busy this host is, which decides how ranks wait and how large their chunks are."""

    cores: int
    job_ranks: int


@dataclass(frozen=True)
class _PeerInfo:
    """What each rank tells the others first. It travels as JSON."""

    host_id: str
    host_name: str
    settings: dict[str, str]
    cpus: list[int]
    quota: float
    load: Sequence[int] | None
    token: str


# A subgroup competes for cores with all ranks of the job.
_load_of_world: _Load | None = None


def create_backend(options: Any, backend_options: Any) -> "Backend":
    """The creator that torch calls on each member of a new group."""
    global_ranks = options.global_ranks_in_group or range(options.group_size)
    name = options.group_id if options.global_ranks_in_group else "default"
    return create_group(
        options.store, name, options.group_rank, global_ranks, options.timeout, backend_options
    )


def create_group(
    store: dist.Store,
    name: str,
    rank: int,
    global_ranks: Sequence[int],
    timeout: timedelta,
    nccl_options: Any = None,
) -> "Backend":
    absence = _absence_test(store, rank, global_ranks)
    return create_from(GroupSpec(store, name, rank, global_ranks, timeout, absence), nccl_options)


def merge_groups(store: dist.Store, name: str, rank: int, size: int, timeout: timedelta) -> "Backend":
    """The ranks come from several jobs, so no global rank names them."""
    return create_from(GroupSpec(store, name, rank, range(size), timeout, lambda rank: None, merged=True))


def create_from(spec: GroupSpec, nccl_options: Any = None) -> "Backend":
    with Bootstrap(spec) as bootstrap:
        peers = [_PeerInfo(**fields) for fields in bootstrap.all_gather(lambda: vars(_describe_self()))]
        bootstrap.channel.raise_any(_differing_settings(peers, spec.global_ranks))
        leaders = bootstrap.find_leaders([peer.host_id for peer in peers])
        host_of_leader = {leader: host for host, leader in enumerate(sorted(set(leaders)))}
        host_of = [host_of_leader[leader] for leader in leaders]
        host_names = [peers[leader].host_name for leader in host_of_leader]
        spans_hosts, lifelines = len(host_names) > 1, []
        control = bootstrap.together(lambda: _attach(bootstrap, host_of, host_names))
        if spans_hosts and spec.name == "default":
            lifelines = lifeline.exchange(bootstrap, control, host_of)
        network = peers[spec.rank].settings["MYEXT_NETWORK"]
        engine = connect_hosts(bootstrap, network, host_of) if spans_hosts else None
        backend = _assemble(bootstrap.channel, control, engine, peers, host_of, nccl_options)
        backend._token, backend._lifelines = peers[0].token, lifelines
        backend._store_file = stores.file_of(spec.store)
        del control, engine  # The backend alone decides when the peers see it leave.
        monitor.watch(backend, spec, peers[0].token, host_names[host_of[spec.rank]])
        bootstrap.channel.finish()
    _extend_torch()
    wind_down_at_exit(os.getpid())
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        loader.load().watch_sigint()
    return backend


def _describe_self() -> _PeerInfo:
    settings = Settings.from_environment()
    monitor.MonitorSettings.from_environment()  # A bad one then raises on all ranks.
    loader.load()
    return _PeerInfo(
        host_id=settings.host_id.casefold(),
        host_name=settings.host_id or socket.gethostname(),
        settings={**settings.shared(), "the myext version": __version__},
        cpus=sorted(os.sched_getaffinity(0)),
        quota=cpu_quota(),
        load=_load_of_world if dist.is_initialized() else None,
        token=monitor.new_token(),
    )


def _differing_settings(peers: Sequence[_PeerInfo], global_ranks: Sequence[int]) -> dict[int, str]:
    """An error for each rank whose settings are not rank 0's."""
    return {
        rank: f"{setting} is {value}, but {usual} on {spell(global_ranks[:1])}"
        for rank, peer in enumerate(peers)
        for setting, value in peer.settings.items()
        if value != (usual := peers[0].settings.get(setting))
    }


def _attach(bootstrap: Bootstrap, host_of: list[int], host_names: list[str]) -> "ControlBlock":
    """Maps the host's shared memory. From then on the host's other ranks see this one as alive."""
    channel, native = bootstrap.channel, loader.load()
    topology = native.Topology(channel.name, channel.rank, list(channel.global_ranks), host_of, host_names)
    local_size = host_of.count(host_of[channel.rank])
    control: ControlBlock = native.ControlBlock(
        topology, bootstrap.share(lambda: native.create_segment(local_size))
    )
    return control


def _assemble(
    channel: BootstrapChannel,
    control: "ControlBlock",
    engine: "NetworkEngine | None",
    peers: Sequence[_PeerInfo],
    host_of: Sequence[int],
    nccl_options: Any,
) -> "Backend":
    host, settings = host_of[channel.rank], peers[channel.rank].settings
    load = _load_of([peer for peer, other in zip(peers, host_of, strict=True) if other == host])
    store = channel.private_store("nccl")
    backend: Backend = loader.load().Backend(
        control=control,
        engine=engine,
        timeout=channel.timeout,
        cores=load.cores,
        job_ranks=load.job_ranks,
        checks=CHECKS.index(settings["MYEXT_CHECKS"]),
        gpu_route=settings["MYEXT_GPU_ROUTE"],
        device_api=DeviceApi(
            store, channel.name, channel.rank, channel.global_ranks, host, channel.timeout, nccl_options
        ),
        nccl_options=nccl_options if isinstance(nccl_options, _Options) else None,
    )
    return backend


@functools.cache
def _extend_torch() -> None:
    """Once, and only in a program that has a group of ours."""
    for name, method in loader.load().ordered_future_methods(torch._C.Future).items():
        Patch(torch._C.Future, name, method).apply()
    copyreg.pickle(dist.ProcessGroup, _refuse_pickling)
    make_name_known()
    try:
        importlib.import_module("torch_ext").enable_tracing()
    except Exception:  # The backend needs none of it.
        logging.getLogger("torch_ext").warning(
            "myext: collectives cannot be traced or compiled", exc_info=True
        )


def _refuse_pickling(group: dist.ProcessGroup) -> Any:
    if find_backend(group) is None:
        return group.__reduce_ex__(pickle.DEFAULT_PROTOCOL)  # torch's own error.
    raise TypeError(
        "myext: cannot pickle or copy a ProcessGroup, which lives in its process. Leave it out in "
        "__getstate__ or save a state_dict(), and make it anew from dist.get_process_group_ranks(group)."
    )


def _load_of(peers: Sequence[_PeerInfo]) -> _Load:
    global _load_of_world
    if peers[0].load:
        return _Load(*peers[0].load)
    cores = usable_cores((peer.cpus for peer in peers), min(peer.quota for peer in peers))
    load = _Load(cores, len(peers))
    if not dist.is_initialized():
        _load_of_world = load
    return load


def _absence_test(
    store: dist.Store, own_rank: int, global_ranks: Sequence[int]
) -> Callable[[int], str | None]:
    world = find_backend(dist.group.WORLD) if dist.is_initialized() else None
    runs_on_gloo = replacement.runs_on_gloo(store, own_rank) if replacement.replacing.get() else None

    def absence(rank: int) -> str | None:
        if world and world._has_left(global_ranks[rank]):
            return "died or exited"
        if not dist.is_initialized() and launcher.hides_failure_of(rank, own_rank, len(global_ranks)):
            return "died or exited"
        if runs_on_gloo and runs_on_gloo(rank):
            return "went to gloo itself: give every rank the same MYEXT_REPLACE, and torch_ext"
        return None

    return absence
