"""The values that a call gives to a rank, from those that its peers have posted."""

import functools
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from torch_ext._costs.plan.events import Meeting, Posted
from torch_ext._costs.plan.signatures import agree, fits
from torch_ext._costs.plan.values import Lazy, Steps
from torch_ext._graphs.calls.flows import Flow

COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class NotYet(Exception):
    """`ranks` have yet to make their call in a meeting, or to send for a recv. With none, nobody will."""

    def __init__(self, what: Meeting | Posted | None = None, ranks: Collection[int] = ()) -> None:
        self.what, self.ranks = what, ranks


def sender_of(recv: Posted) -> Posted:
    if recv.partner is None:
        raise NotYet(recv, recv.group.members if recv.peer is None else [recv.peer])
    if not agree([recv, recv.partner]):
        raise NotYet
    return recv.partner


def result_of(own: Posted, output: int) -> Lazy:
    """Its elements, in order."""
    assert own.flow is not None and own.flow.takes is not None
    if own.meeting and own.flow.reduces and own.flow.gives and own.flow.gives.division == "whole":
        return own.meeting.sums.setdefault(output, Lazy(_result, own, own.flow, output))  # The same for all.
    return Lazy(_result, own, own.flow, output)


def _result(own: Posted, flow: Flow, output: int) -> Steps:
    assert flow.takes is not None
    members, index = flow.takes.owners(output)
    pieces = []
    for giver in _givers(own, members if flow.source is None else [flow.source]):
        assert giver.flow is not None and giver.flow.gives is not None
        part = giver.flow.gives.parts(own.index)[index]
        if (value := (yield giver.values[part.tensor])) is None:
            return None
        pieces.append(value.flatten()[part.start : part.stop])
    if not flow.reduces:
        return torch.cat(pieces)
    total = functools.reduce(COMBINE[own.reduce_op], pieces)
    if own.reduce_op != "AVG":
        return total
    return total.div(len(pieces), rounding_mode=None if total.is_floating_point() else "trunc")


def _givers(own: Posted, members: Collection[int]) -> list[Posted]:
    if own.meeting is None:
        return [sender_of(own)]
    calls, everyone = own.meeting.calls, own.group.members
    ranks = everyone if len(members) == len(everyone) else [everyone[member] for member in members]
    if len(calls) < len(ranks) or ranks[0] not in calls:  # They are one, or all.
        raise NotYet(own.meeting, ranks)
    givers = [calls[rank] for rank in ranks]
    if not all(each.signature.common == own.signature.common and fits(each, own) for each in givers):
        raise NotYet
    return givers
