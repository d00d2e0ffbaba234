"""What ranks must agree on in a call, by the rules of the real backend."""

import itertools
from collections.abc import Sequence

import torch

from torch_ext._costs.plan.events import Posted, Signature
from torch_ext._graphs.calls.call import Call
from torch_ext._graphs.calls.flows import Counts, Flow

_MOST_COUNTS = 8


def signature_of(call: Call, flow: Flow, members: Sequence[int]) -> Signature:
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
    gives, takes = (side.counts() if side else None for side in (flow.gives, flow.takes))
    sizes = _spell(gives if gives is not None else takes)
    if None not in (gives, takes) and gives != takes:
        sizes = f"gives {_spell(gives)}; takes {_spell(takes)}"
    head = f"{' '.join(words)} {dtypes}"
    return Signature(f"{head}[{sizes}] per rank{root}", (head, root), gives, takes)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _spell(counts: Counts | None) -> str:
    if not isinstance(counts, tuple):
        return str(counts)
    return ", ".join(map(str, counts[:_MOST_COUNTS])) + ", ..." * (len(counts) > _MOST_COUNTS)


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


def count_for(counts: Counts | None, peer: Posted) -> int | None:
    return counts[peer.index] if isinstance(counts, tuple) else counts
