"""`catch_up`: all ranks take the state of one that has come furthest."""

import io
import numbers
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from torch_ext._backend.lookup import find_backend
from torch_ext._compat import groups
from torch_ext._compat.dispatch import mode_stack
from torch_ext._compat.modes import PretendingMode
from torch_ext._compat.tensors import tensors_in
from torch_ext._text import spell


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def catch_up(step: int, *holders: Stateful) -> int:
    """Gives every rank the state of the first rank with the highest `step`, and returns that count.

    Every rank of the default group calls it, with the same kinds of holders in the same order: modules,
    optimizers, schedulers and the like. Nothing is loaded until all has arrived, so if it raises because a
    rank is lost, this rank's state is as before.

    >>> import torch, torch.distributed as dist, torch_ext
    >>> _ = torch_ext.ensure_process_group()
    >>> module = torch.nn.Linear(4, 1)
    >>> torch_ext.catch_up(7, module, torch.optim.Adam(module.parameters()))
    7
    >>> dist.destroy_process_group()
    """
    _check_arguments(step, holders)
    world = groups.default_group()
    # Our backend takes CPU tensors whichever devices torch has it serve, and then knows of a failure at once.
    carrier: Any = find_backend(world) or world
    states = [holder.state_dict() for holder in holders]
    tensors = list(tensors_in(states))
    _refuse_shards(holders, tensors)
    # In a dry run all peers hold what this rank does.
    if world.size() == 1 or any(isinstance(mode, PretendingMode) for mode in mode_stack()):
        return int(step)

    table = torch.empty(world.size(), 2, dtype=torch.int64, device="cpu")
    carrier.allgather([list(table)], [table.new_tensor([step, len(holders)])]).wait()
    steps, counts = table.t().tolist()
    if odd := [rank for rank, count in enumerate(counts) if count != counts[0]]:
        raise ValueError(f"catch_up: rank 0 passed {counts[0]} holders, unlike {spell(odd)}")
    highest: int = max(steps)
    file = _broadcast(carrier, states, steps.index(highest))
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    del states, tensors

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device is None else storage.to(device=device)

    # The source loads it too, since loading may round: an optimizer casts its state to the weights' dtype.
    for holder, state in zip(holders, torch.load(file, place, weights_only=False), strict=True):
        holder.load_state_dict(state)
    return highest


def _check_arguments(step: int, holders: Sequence[Stateful]) -> None:
    if isinstance(step, bool) or not isinstance(step, numbers.Integral):
        raise TypeError(f"catch_up: step must be an integer, got {type(step).__name__}")
    for holder in holders:
        if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
            raise TypeError(f"catch_up: {type(holder).__name__} lacks state_dict or load_state_dict")


def _refuse_shards(holders: Sequence[Stateful], tensors: Sequence[torch.Tensor]) -> None:
    """Every rank would get the source's shard in place of its own."""
    weights = [holder.parameters() for holder in holders if isinstance(holder, torch.nn.Module)]
    optimized = [getattr(holder, "param_groups", ()) for holder in holders]
    for tensor in tensors_in(tensors, *map(list, weights), optimized):
        if type(tensor).__name__ in ("DTensor", "ShardedTensor") or hasattr(tensor, "_fsdp_flattened"):
            raise ValueError(
                "catch_up copies one rank's state to all, so it cannot serve a model that is sharded, as by "
                "FSDP or tensor parallelism. Load a checkpoint instead."
            )


def _broadcast(carrier: Any, states: list[Any], source: int) -> io.BytesIO:
    file, cause = io.BytesIO(), None
    if carrier.rank() == source:
        try:
            torch.save(states, file)
        except Exception as error:
            cause = error
    size = torch.tensor([0 if cause else file.tell()], device="cpu")
    carrier.broadcast(size, source).wait()
    if not size:
        raise ValueError(f"catch_up: rank {source} cannot pickle its state") from cause
    if carrier.rank() != source:
        file.seek(int(size) - 1)
        file.write(b"\0")
    carrier.broadcast(torch.frombuffer(file.getbuffer(), dtype=torch.uint8), source).wait()
    file.seek(0)
    return file
