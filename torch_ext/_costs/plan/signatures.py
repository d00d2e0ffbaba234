"""What ranks must agree on in a call, by the rules of the real backend."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torch_ext._costs.plan.events import Counts, Posted, Signature
from torch_ext._graphs.calls.call import Call

_MOST_COUNTS = 8


def signature_of(call: Call, members: Sequence[int], index: int) -> Signature:
    kind, tensors = call.form.kind, [*call.inputs, *call.outputs]
    dtypes = "/".join(dict.fromkeys(_name(tensor.dtype) for tensor in tensors if tensor.numel()))
    dtypes = dtypes or "".join(_name(tensor.dtype) for tensor in tensors[:1])
    words = [kind, *([call.reduce_op] if "reduce_op" in call.form.fields else [])]
    root = f", root {members[call.root]}" if "root" in call.form.fields else ""
    if kind == "barrier":
        return Signature(kind, kind)
    if kind in ("send", "recv"):
        data = f"{dtypes}[{tensors[0].numel()}]"
        return Signature(f"{kind} {data}", data)
    if call.form.is_in_place or call.form.name.endswith("_coalesced"):
        sizes = (
            "sparse" if call.inputs[0].is_sparse else " + ".join(str(each.numel()) for each in call.inputs)
        )
        text = f"{' '.join(words)} {dtypes}[{sizes}]{root}"
        return Signature(text, text)
    gives, takes = _counts(call, len(members), index)
    sizes = _spell(gives if gives is not None else takes)
    if None not in (gives, takes) and gives != takes:
        sizes = f"gives {_spell(gives)}; takes {_spell(takes)}"
    head = f"{' '.join(words)} {dtypes}"
    return Signature(f"{head}[{sizes}] per rank{root}", (head, root), gives, takes)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _spell(counts: Counts) -> str:
    if not isinstance(counts, tuple):
        return str(counts)
    return ", ".join(map(str, counts[:_MOST_COUNTS])) + ", ..." * (len(counts) > _MOST_COUNTS)


def _each(counts: Iterable[int]) -> Counts:
    listed = tuple(counts)
    return listed[0] if len(set(listed)) == 1 else listed


def _parts(tensors: list[Tensor], splits: Sequence[int], size: int) -> Counts:
    """Of a list with a tensor for each member, or of one tensor for all."""
    if len(tensors) == size and not splits:
        return _each(tensor.numel() for tensor in tensors)
    (tensor,) = tensors
    return _each(rows * tensor.shape[1:].numel() for rows in splits) if splits else tensor.numel() // size


def _counts(call: Call, size: int, index: int) -> tuple[Counts, Counts]:
    kind, is_root = call.form.kind, index == call.root
    gives: Counts = None
    takes: Counts = None
    if kind in ("all_gather", "gather"):
        gives = call.inputs[0].numel()
    elif kind != "scatter" or is_root:
        gives = _parts(call.inputs, call.input_splits, size)
    if kind in ("reduce_scatter", "scatter"):
        takes = call.outputs[0].numel()
    elif kind != "gather" or is_root:
        takes = _parts(call.outputs, call.output_splits, size)
    return gives, takes


def agree(calls: Sequence[Posted]) -> bool:
    return len({call.signature.common for call in calls}) == 1 and misfit(calls) is None


def misfit(calls: Sequence[Posted]) -> tuple[Posted, Posted] | None:
    """A rank that gives another more or less than that one takes, and that one."""
    signatures = {call.signature for call in calls}
    counts = {each for signature in signatures for each in (signature.gives, signature.takes)} - {None}
    if len(counts) <= 1 and not any(isinstance(each, tuple) for each in counts):
        return None
    return next((pair for pair in itertools.product(calls, calls) if not fits(*pair)), None)


def fits(giver: Posted, taker: Posted) -> bool:
    given, taken = count_for(giver.signature.gives, taker), count_for(taker.signature.takes, giver)
    return given == taken or given is None or taken is None


def count_for(counts: Counts, peer: Posted) -> int | None:
    return counts[peer.index] if isinstance(counts, tuple) else counts
