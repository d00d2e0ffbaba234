"""What is measured side by side: torch.distributed backends, and a local copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from torch_ext._backend.build import loader
from torch_ext._cli.bench.buffers import Buffers

Call = Callable[[], object]

# torch 2.13 renamed it, and warns on every call of the old name.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def in_sequence(first: Call, second: Call) -> Call:
    return lambda: (first(), second())


class Peer:
    """Makes the calls to time. A method returns None for what the peer cannot do."""

    def align(self) -> None:
        """Lets all ranks go on at the same moment."""

    def collective(self, buffers: Buffers, asynchronous: bool) -> Call | None:
        return None

    def barrier(self, asynchronous: bool) -> Call | None:
        return None

    def new_group(self, clean_ups: list[Call]) -> Call | None:
        """The call makes a group of all ranks, uses it once, and adds its removal to `clean_ups`."""
        return None


class TorchPeer(Peer):
    """A backend, called through torch.distributed as a program would."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self.group: Any = dist.new_group(backend=backend)

    def align(self) -> None:
        dist.barrier(self.group)

    def collective(self, buffers: Buffers, asynchronous: bool) -> Call | None:
        source, target = buffers.input, buffers.output
        if buffers.op == "ping_pong":
            unsupported = self._backend == "gloo" and source.is_cuda
            return None if unsupported else self._ping_pong(buffers, asynchronous)
        calls: dict[str, tuple[Any, ...]] = {
            "all_reduce": (dist.all_reduce, source),
            "all_gather": (dist.all_gather, list(target.chunk(buffers.ranks)), source),
            "reduce": (dist.reduce, source, 0),
            "reduce_scatter": (_reduce_scatter, target, source),
            "broadcast": (dist.broadcast, source, 0),
            "all_to_all": (dist.all_to_all_single, target, source),
        }
        return self._bind(asynchronous, *calls[buffers.op])

    def barrier(self, asynchronous: bool) -> Call | None:
        return self._bind(asynchronous, dist.barrier)

    def new_group(self, clean_ups: list[Call]) -> Call | None:
        def call() -> None:
            group = dist.new_group(backend=self._backend)
            dist.barrier(group)  # A backend may put off connecting until the first use.
            clean_ups.append(partial(dist.destroy_process_group, group))

        return call

    def _bind(self, asynchronous: bool, function: Callable[..., Any], *arguments: object) -> Call:
        if not asynchronous:
            return partial(function, *arguments, group=self.group)
        start = partial(function, *arguments, group=self.group, async_op=True)
        return lambda: start().wait()

    def _ping_pong(self, buffers: Buffers, asynchronous: bool) -> Call:
        def bind(blocking: Any, starting: Any, tensor: torch.Tensor, other: int) -> Call:
            call = partial(starting if asynchronous else blocking, tensor, other, group=self.group)
            return (lambda: call().wait()) if asynchronous else call

        send, receive = partial(bind, dist.send, dist.isend), partial(bind, dist.recv, dist.irecv)
        last = buffers.ranks - 1
        if buffers.rank == 0:
            return in_sequence(send(buffers.input, last), receive(buffers.output, last))
        if buffers.rank == last:
            return in_sequence(receive(buffers.output, 0), send(buffers.output, 0))
        return lambda: None


class LimitPeer(TorchPeer):
    """A backend of the benchmark's own, which does not communicate."""

    def __init__(self, backend_class: str) -> None:
        def create(options: Any, backend_options: Any) -> Any:
            return getattr(loader.load(), backend_class)(options.group_rank, options.group_size)

        name = f"myext_bench_{backend_class.lower()}"
        dist.Backend.register_backend(name, create, extended_api=True, devices=["cpu", "cuda"])
        super().__init__(name)

    def align(self) -> None:
        pass


class NoopPeer(LimitPeer):
    """The limit that torch sets: the same call on a backend that returns at once."""

    def __init__(self) -> None:
        super().__init__("NullBackend")


class CopyPeer(LimitPeer):
    """The limit that memory sets: every rank copies its input once. Programs do so through its group."""

    def __init__(self) -> None:
        super().__init__("CopyingBackend")

    def collective(self, buffers: Buffers, asynchronous: bool) -> Call:
        return partial(torch.zeros_like(buffers.input).copy_, buffers.input)

    def barrier(self, asynchronous: bool) -> None:
        return None

    def new_group(self, clean_ups: list[Call]) -> None:
        return None
