"""The steps that the ranks of a new group take together, to learn who shares memory and to share it."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch_ext._backend.bootstrap.arrivals import ArrivalWatch
from torch_ext._backend.bootstrap.channel import GroupSpec
from torch_ext._backend.bootstrap.fd_channel import FdChannel
from torch_ext._backend.bootstrap.peer import PeerChannel
from torch_ext._backend.bootstrap.root import RootChannel

T = TypeVar("T")


class Bootstrap(contextlib.ExitStack):
    """One rank's part in the rendezvous. Leaving the context closes its sockets."""

    def __init__(self, spec: GroupSpec) -> None:
        super().__init__()
        self.channel: RootChannel | PeerChannel = RootChannel(spec) if spec.rank == 0 else PeerChannel(spec)
        self.enter_context(self.channel)
        self._arrivals = self.enter_context(ArrivalWatch(spec))
        self.channel.on_wait = self._arrivals.report
        self._fd_channel: FdChannel | None = None
        self._parents: list[int | None] = []  # From whom each rank gets its host's segment.

    def all_gather(self, contribute: Callable[[], Any]) -> list[Any]:
        """As the channel's, but a rank that fails also releases those that wait for its descriptor."""

        def contribute_or_close() -> Any:
            try:
                return contribute()
            except BaseException:
                self._close_fd_channel()  # The store may need its descriptors, too.
                raise

        values = self.channel.all_gather(contribute_or_close)
        self.channel.on_wait = lambda late, seconds: None  # All have come.
        self._arrivals.close()
        return values

    def together(self, step: Callable[[], T]) -> T:
        """Returns what `step` returned on this rank, once it has succeeded on all."""
        results: list[T] = []
        self.all_gather(lambda: results.append(step()))
        return results[0]

    def find_leaders(self, host_ids: Sequence[str]) -> list[int]:
        """For each rank, the lowest rank that shares its memory and its host id."""
        if self.channel.all_local and len(set(host_ids)) == 1:
            return [0] * len(host_ids)
        rank = self.channel.rank
        self._fd_channel = fd_channel = self.enter_context(FdChannel(self.channel.timeout))
        addresses = self.all_gather(fd_channel.listen)
        lower = [other for other in reversed(range(rank)) if host_ids[other] == host_ids[rank]]
        self._parents = self.all_gather(
            lambda: fd_channel.connect((other, addresses[other]) for other in lower)
        )
        leaders: list[int] = []
        for other, parent in enumerate(self._parents):
            leaders.append(other if parent is None else leaders[parent])
        return leaders

    def share(self, create: Callable[[], int]) -> int:
        """Returns the descriptor that `create` makes on this rank's leader. Call it within `together`."""
        channel, fd_channel = self.channel, self._fd_channel
        if fd_channel:
            descriptor = create() if self._parents[channel.rank] is None else fd_channel.receive_descriptor()
        else:
            descriptor = create() if isinstance(channel, RootChannel) else channel.receive_descriptor()
        try:
            if fd_channel:
                fd_channel.send_descriptor(descriptor, children=self._parents.count(channel.rank))
            elif isinstance(channel, RootChannel):
                channel.send_descriptor(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        self._close_fd_channel()
        return descriptor

    def _close_fd_channel(self) -> None:
        if self._fd_channel:
            self._fd_channel.close()
