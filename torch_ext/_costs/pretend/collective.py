"""One logged collective, and what it costs the rank that called it."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from torch_ext._compat.tensors import values_and_indices
from torch_ext._graphs.calls.call import Call


@dataclass(frozen=True, kw_only=True)
class Collective:
    """One call, as one rank sees it.

    Attributes:
        kind: "all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter", "reduce_scatter",
            "all_to_all", "send", "recv" or "barrier", whichever form of it was called.
        group: the global ranks of the group's members.
        module: under ``analyze``, the name of the innermost running module, "" for the model. Otherwise None.
        input_bytes, output_bytes: the size of the tensors passed. An in-place tensor counts as both.
        ring_bytes: what this rank would send if the group were a ring.
        reduce_op: "SUM", "MAX" and so on, or None if nothing is reduced.
        reduce_flops: the elements that this rank would combine in that ring.

    >>> import torch, torch.distributed as dist, torch_ext
    >>> with torch_ext.dry_run(world_size=4) as log:
    ...     dist.all_reduce(torch.ones(100))
    >>> log[0].kind, log[0].input_bytes, log[0].ring_bytes, log[0].reduce_flops
    ('all_reduce', 400, 600, 75)
    """

    kind: str
    group: tuple[int, ...]
    module: str | None
    input_bytes: int
    output_bytes: int
    ring_bytes: int
    reduce_op: str | None
    reduce_flops: int


def measure(call: Call, group: tuple[int, ...], rank: int, module: str | None) -> Collective:
    """The cost of `call` to the member of `group` at index `rank`."""
    input_bytes, output_bytes = _bytes(call.inputs), _bytes(call.outputs)
    return Collective(
        kind=call.form.kind,
        group=group,
        module=module,
        input_bytes=input_bytes,
        output_bytes=output_bytes,
        ring_bytes=_ring_bytes(call, len(group), rank, input_bytes, output_bytes),
        reduce_op=call.reduce_op if "reduce_op" in call.form.fields else None,
        reduce_flops=_reduce_flops(call, len(group), rank),
    )


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(part.nbytes for tensor in tensors for part in values_and_indices(tensor))


def _ring_bytes(call: Call, size: int, rank: int, input_bytes: int, output_bytes: int) -> int:
    match call.form.kind:
        case "all_reduce":  # A reduce-scatter, then an all-gather.
            return 2 * input_bytes * (size - 1) // size
        case "reduce_scatter":
            return input_bytes * (size - 1) // size
        case "all_gather":
            return output_bytes * (size - 1) // size
        case "broadcast":  # A chain that starts at the root.
            return 0 if (rank + 1) % size == call.root else input_bytes
        case "reduce" | "gather":
            return 0 if rank == call.root else input_bytes
        case "scatter" | "all_to_all":
            return input_bytes - _bytes_kept(call, size, rank, input_bytes)
    return input_bytes


def _bytes_kept(call: Call, size: int, rank: int, input_bytes: int) -> int:
    if input_bytes == 0:
        return 0
    if call.form.name != "all_to_all_single":
        return call.inputs[rank].nbytes
    splits = call.input_splits
    return input_bytes * splits[rank] // sum(splits) if splits else input_bytes // size


def _reduce_flops(call: Call, size: int, rank: int) -> int:
    elements = sum(values_and_indices(tensor)[0].numel() for tensor in call.inputs)
    match call.form.kind:
        case "all_reduce" | "reduce_scatter":
            return elements * (size - 1) // size
        case "reduce":  # A chain that ends at the root: its first rank only sends.
            return 0 if rank == (call.root + 1) % size else elements
    return 0
