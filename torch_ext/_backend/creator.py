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
from torch_ext._backend.bootstrap.channel import Invitation, Meeting, meet, spell
from torch_ext._backend.bootstrap.fd_channel import Doorway, cpu_quota, usable_cores
from torch_ext._backend.gloo import create_gloo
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
    with meet(Invitation(store, name, rank, global_ranks, timeout, _departure_test())) as meeting:
        with Doorway(timeout) as doorway:
            backend, spans_hosts = _Rendezvous(meeting, doorway, nccl_options).run()
        if spans_hosts:
            backend._connect(create_gloo(meeting))
        meeting.adjourn()
    enable_tracing()
    wind_down_at_exit(os.getpid())
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        loader.load().watch_sigint()
    return backend


class _Rendezvous:
    """The steps that all ranks take together: introduce, follow a leader, attach to its memory."""

    def __init__(self, meeting: Meeting, doorway: Doorway, nccl_options: Any) -> None:
        self._meeting = meeting
        self._doorway = doorway
        self._nccl_options = nccl_options

    def run(self) -> tuple["Backend", bool]:
        """Returns the backend, and whether the group spans hosts."""
        self._cards = self._together(self._introduce)
        if self._meeting.all_near and len({card["host_id"] for card in self._cards}) == 1:
            self._leaders = [0] * len(self._cards)  # They have found their leader already.
            self._together(self._attach_to_rank_0)
        else:
            self._leaders = self._together(self._follow)
            self._together(lambda: self._attach(self._doorway))
        return self._backend, len(set(self._leaders)) > 1

    def _together(self, step: Callable[[], Any]) -> list[Any]:
        def step_or_close() -> Any:
            try:
                return step()
            except BaseException:
                self._doorway.close()  # Releases ranks that wait for us, and descriptors for the store.
                raise

        return self._meeting.gather(step_or_close)

    def _introduce(self) -> dict[str, Any]:
        self._settings = Settings.from_environment()
        loader.load()
        load = _load_of_world if dist.is_initialized() else None
        return {
            "host_id": self._settings.host_id.casefold(),
            "host_name": self._settings.host_id or socket.gethostname(),
            "settings": {**self._settings.shared(), "the myext version": __version__},
            "cpus": sorted(os.sched_getaffinity(0)),
            "quota": cpu_quota(),
            "load": load and [load.cores, load.job_ranks],
            "address": self._doorway.listen(),
        }

    def _compare_settings(self) -> None:
        rank, cards = self._meeting.rank, self._cards
        for setting, value in cards[rank]["settings"].items():
            if value != (usual := cards[0]["settings"][setting]):
                raise ValueError(
                    f"{setting} is {value}, but {usual} on {spell(self._meeting.global_ranks[:1])}"
                )

    def _follow(self) -> int:
        self._compare_settings()
        rank, cards = self._meeting.rank, self._cards
        leader = self._doorway.follow(
            (other, cards[other]["address"])
            for other in range(rank)
            if cards[other]["host_id"] == cards[rank]["host_id"]
        )
        return rank if leader is None else leader

    def _attach_to_rank_0(self) -> None:
        self._compare_settings()
        self._attach(self._meeting)

    def _attach(self, courier: Meeting | Doorway) -> None:
        meeting, native = self._meeting, loader.load()
        host_of_leader = {leader: host for host, leader in enumerate(sorted(set(self._leaders)))}
        host_of = [host_of_leader[leader] for leader in self._leaders]
        host = host_of[meeting.rank]
        names = [self._cards[leader]["host_name"] for leader in host_of_leader]
        roster = native.Roster(meeting.name, meeting.rank, list(meeting.global_ranks), host_of, names)
        neighbours = [card for card, other in zip(self._cards, host_of, strict=True) if other == host]
        load = _load_of(neighbours)
        platform = Platform(
            meeting.private_store("nccl"),
            meeting.name,
            meeting.rank,
            meeting.global_ranks,
            host,
            meeting.timeout,
            self._settings.gpu_route,
            self._nccl_options,
        )
        self._backend = native.Backend(
            roster,
            self._obtain_segment(courier, len(neighbours)),
            meeting.timeout,
            load.cores,
            load.job_ranks,
            CHECKS.index(self._settings.checks),
            platform,
            platform.cpu_is_gpu,
        )

    def _obtain_segment(self, courier: Meeting | Doorway, seats: int) -> int:
        if self._leaders[self._meeting.rank] != self._meeting.rank:
            return courier.receive()
        descriptor: int = loader.load().create_segment(seats)
        try:
            courier.hand_out(descriptor, seats - 1)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor


def _load_of(cards: Sequence[dict[str, Any]]) -> _Load:
    global _load_of_world
    if cards[0]["load"]:
        return _Load(*cards[0]["load"])
    cores = usable_cores((card["cpus"] for card in cards), min(card["quota"] for card in cards))
    load = _Load(cores, len(cards))
    if not dist.is_initialized():
        _load_of_world = load
    return load


def _departure_test() -> Callable[[int], bool]:
    """Whether a global rank is known to be gone, as far as the default group can tell."""
    world = find_backend(dist.group.WORLD) if dist.is_initialized() else None
    return world._has_left if world else lambda rank: False
