"""Makes the backend of one process group: rendezvous, shared memory, and Gloo if the ranks span hosts."""

import os
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from torch_ext import __version__
from torch_ext._backend.bootstrap.channel import GroupSpec, spell
from torch_ext._backend.bootstrap.rendezvous import Bootstrap
from torch_ext._backend.cores import cpu_quota, usable_cores
from torch_ext._backend.gloo import connect_gloo, prepare_gloo
from torch_ext._backend.gpu import Platform
from torch_ext._backend.lifetime import wind_down_at_exit
from torch_ext._backend.settings import CHECKS, Settings
from torch_ext._build import loader
from torch_ext.inspection import find_backend
from torch_ext.tracing import enable_tracing

if TYPE_CHECKING:
    from torch_ext._C import Backend


@dataclass(frozen=True)
class _Load:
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
    load: list[int] | None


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
    with Bootstrap(GroupSpec(store, name, rank, global_ranks, timeout, _departure_test())) as bootstrap:
        peers = [_PeerInfo(**fields) for fields in bootstrap.all_gather(lambda: vars(_describe_self()))]
        bootstrap.channel.raise_any(_differing_settings(peers, global_ranks))
        leaders = bootstrap.find_leaders([peer.host_id for peer in peers])
        spans_hosts = len(set(leaders)) > 1

        def attach() -> tuple["Backend", list[Any]]:
            backend = _attach(bootstrap, peers, leaders, nccl_options)
            return backend, prepare_gloo(len(peers), bootstrap) if spans_hosts else []

        backend, devices = bootstrap.together(attach)
        if spans_hosts:
            backend._connect(bootstrap.together(lambda: connect_gloo(bootstrap.channel, devices)))
        bootstrap.channel.finish()
    enable_tracing()
    wind_down_at_exit(os.getpid())
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        loader.load().watch_sigint()
    return backend


def _describe_self() -> _PeerInfo:
    settings = Settings.from_environment()
    loader.load()
    load = _load_of_world if dist.is_initialized() else None
    return _PeerInfo(
        host_id=settings.host_id.casefold(),
        host_name=settings.host_id or socket.gethostname(),
        settings={**settings.shared(), "the myext version": __version__},
        cpus=sorted(os.sched_getaffinity(0)),
        quota=cpu_quota(),
        load=[load.cores, load.job_ranks] if load else None,
    )


def _differing_settings(peers: Sequence[_PeerInfo], global_ranks: Sequence[int]) -> dict[int, str]:
    """An error for each rank whose settings are not rank 0's."""
    return {
        rank: f"{setting} is {value}, but {usual} on {spell(global_ranks[:1])}"
        for rank, peer in enumerate(peers)
        for setting, value in peer.settings.items()
        if value != (usual := peers[0].settings.get(setting))
    }


def _attach(
    bootstrap: Bootstrap, peers: Sequence[_PeerInfo], leaders: Sequence[int], nccl_options: Any
) -> "Backend":
    """Makes this rank's backend on its host's shared memory."""
    channel, native, settings = bootstrap.channel, loader.load(), peers[bootstrap.channel.rank].settings
    host_of_leader = {leader: host for host, leader in enumerate(sorted(set(leaders)))}
    host_of = [host_of_leader[leader] for leader in leaders]
    host = host_of[channel.rank]
    names = [peers[leader].host_name for leader in host_of_leader]
    roster = native.Roster(channel.name, channel.rank, list(channel.global_ranks), host_of, names)
    local_peers = [peer for peer, other in zip(peers, host_of, strict=True) if other == host]
    load = _load_of(local_peers)
    platform = Platform(
        channel.private_store("nccl"),
        channel.name,
        channel.rank,
        channel.global_ranks,
        host,
        channel.timeout,
        settings["MYEXT_GPU_ROUTE"],
        nccl_options,
    )
    backend: Backend = native.Backend(
        roster,
        bootstrap.share(lambda: native.create_segment(len(local_peers))),
        channel.timeout,
        load.cores,
        load.job_ranks,
        CHECKS.index(settings["MYEXT_CHECKS"]),
        platform,
        platform.cpu_is_gpu,
    )
    return backend


def _load_of(peers: Sequence[_PeerInfo]) -> _Load:
    global _load_of_world
    if peers[0].load:
        return _Load(*peers[0].load)
    cores = usable_cores((peer.cpus for peer in peers), min(peer.quota for peer in peers))
    load = _Load(cores, len(peers))
    if not dist.is_initialized():
        _load_of_world = load
    return load


def _departure_test() -> Callable[[int], bool]:
    """Whether a global rank is known to be gone, as far as the default group can tell."""
    world = find_backend(dist.group.WORLD) if dist.is_initialized() else None
    return world._has_left if world else lambda rank: False
