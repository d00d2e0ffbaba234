"""What each collective does to its tensors: which elements a rank gives to each member, and takes from each.

Dry runs answer a call from this, and plans check calls and carry values by it. A flow holds no tensor.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from torch_ext._backend.build import loader
from torch_ext._graphs.calls.call import Call

Counts = int | tuple[int, ...]
"""Elements for or from each member of a group: the same for all, or one by one."""


class Part(NamedTuple):
    """A run of elements in one of a call's inputs, or of its outputs."""

    tensor: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Side:
    """How a call's inputs, or its outputs, are divided among the members.

    All members get the "whole" of them, or tensors of their own from a "list", or a run of each "split" one.
    """

    division: Literal["whole", "list", "split"]
    sizes: tuple[int, ...]
    members: int
    bounds: tuple[int, ...] = ()
    """Of an uneven split."""

    def parts(self, member: int) -> list[Part]:
        """One, or one for each tensor of a coalesced call."""
        if self.division == "whole":
            return [Part(at, 0, size) for at, size in enumerate(self.sizes)]
        if self.division == "list":
            each = len(self.sizes) // self.members
            return [Part(at, 0, self.sizes[at]) for at in range(member * each, (member + 1) * each)]
        if self.bounds:
            return [Part(0, *self.bounds[member : member + 2])]
        runs = (size // self.members for size in self.sizes)
        return [Part(at, member * run, (member + 1) * run) for at, run in enumerate(runs)]

    def owners(self, tensor: int) -> tuple[range, int]:
        """The members that have a part in this tensor, and its index among their parts."""
        if self.division != "list":
            return range(self.members), tensor
        member, index = divmod(tensor, len(self.sizes) // self.members)
        return range(member, member + 1), index

    def counts(self) -> Counts:
        """Of the first part."""
        members = range(self.members if self.division == "list" or self.bounds else 1)
        counts = tuple(self.parts(member)[0].length for member in members)
        return counts[0] if len(set(counts)) == 1 else counts


@dataclass(frozen=True)
class Flow:
    """A rank takes from each member what that one gives to it. A side that it has no part in is None."""

    gives: Side | None
    takes: Side | None
    reduces: bool
    """Whether what it takes is combined, rather than laid side by side."""
    source: int | None
    """The only member that it takes from, if there is one such. Negative in a recv from any source."""


def flow_of(call: Call, size: int, rank: int) -> Flow:
    """For `rank` in a group of `size`. Refuses the arguments that a real group would."""
    loader.load().check_arguments(call, _topology(size, rank))
    kind, is_root = call.form.kind, rank == call.root
    gives = takes = None
    if kind not in ("barrier", "recv") and (is_root or kind not in ("broadcast", "scatter")):
        divides = kind in ("scatter", "reduce_scatter", "all_to_all")
        gives = _divided(call, "input", size) if divides else _whole(call.inputs, size)
    if kind not in ("barrier", "send") and (is_root or kind not in ("reduce", "gather")):
        divides = kind in ("all_gather", "gather", "all_to_all")
        takes = _divided(call, "output", size) if divides else _whole(call.outputs, size)
    source = {"broadcast": call.root, "scatter": call.root, "recv": call.peer}.get(kind)
    return Flow(gives, takes, "reduce_op" in call.form.fields, source)


def _whole(tensors: Sequence[Tensor], size: int) -> Side:
    return Side("whole", tuple(tensor.numel() for tensor in tensors), size)


def _divided(call: Call, which: str, size: int) -> Side:
    tensors = call.inputs if which == "input" else call.outputs
    sizes = tuple(tensor.numel() for tensor in tensors)
    if "single" not in call.form.name:
        return Side("list", sizes, size)
    if not (splits := call.input_splits if which == "input" else call.output_splits):
        return Side("split", sizes, size)
    row = tensors[0].shape[1:].numel()
    return Side("split", sizes, size, (0, *itertools.accumulate(count * row for count in splits)))


@functools.lru_cache(maxsize=64)
def _topology(size: int, rank: int) -> Any:
    ranks = list(range(size))
    return loader.load().Topology("pretend", rank, ranks, ranks, [""] * size)
