"""Every form of every collective, each written once with the values that it must leave behind."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from tests import reference
from tests.collectives.layouts import Guarded

# torch 2.13 renamed these.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def reduce_op(name, rank):
    if name == "PREMUL_SUM":
        return dist._make_nccl_premul_sum(reference.factor_of(rank))
    return getattr(dist.ReduceOp, name)


@dataclass(frozen=True)
class Case:
    form: str
    shape: tuple[int, ...] = (5, 7)
    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    root: int = -1  # Modulo the group's size.
    inputs: tuple[str, ...] = ("contiguous",)  # Layouts, which the ranks take in turn.
    outputs: tuple[str, ...] = ("contiguous",)
    async_op: bool = False
    seed: int = 0


class Call:
    """One rank's part in a case."""

    def __init__(self, job, case, group=None):
        self.job, self.case = job, case
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.ranks = range(self.size)
        self.root = case.root % self.size
        self.is_root = self.root == self.rank
        self.options = {"group": group, "async_op": case.async_op}
        self.reduction = {**self.options, "op": reduce_op(case.op, self.rank)}
        self._expectations = []

    def values(self, rank, piece=0, rows=None):
        shape = self.case.shape if rows is None else (rows, *self.case.shape[1:])
        values = reference.sample(shape, self.case.dtype, self.case.seed * 211 + rank * 17 + piece)
        return values[..., :1].expand(shape) if "expanded" in self.case.inputs else values

    def rows(self, *ranks):
        """An uneven first dimension, which is empty for some ranks."""
        rows = self.case.shape[0] if self.case.shape else 1
        turn = self.case.seed + sum(rank * (place + 1) for place, rank in enumerate(ranks))
        return (rows, rows // 2 + 1, 0)[turn % 3]

    def reduced(self, piece=0, rows=None):
        return reference.reduce(self.case.op, [self.values(rank, piece, rows) for rank in self.ranks])

    def input(self, values):
        return self._tensor(values, values, self.case.inputs, 0)

    def output(self, expected, initial=None):
        if initial is None:
            initial = reference.sample(expected.shape, expected.dtype, -1)
        return self._tensor(initial, expected, self.case.outputs, self._roundings())

    def start(self):
        self.work = FORMS[self.case.form](self)
        return self

    def finish(self):
        if self.case.async_op:
            self.work.wait()
        try:
            for guarded, expected, roundings in self._expectations:
                guarded.check(expected, roundings)
        except AssertionError as error:
            raise AssertionError(f"{self.case}: {error}") from error

    def _tensor(self, initial, expected, layouts, roundings):
        guarded = Guarded(initial, layouts[self.rank % len(layouts)], self.job.device)
        self._expectations.append((guarded, expected, roundings))
        return guarded.tensor

    def _roundings(self):
        if self.case.form not in REDUCTIONS or self.case.op in ("MIN", "MAX"):
            return 0
        if self.job.placement.rounds_once:
            return 0
        # Small floats: once in each of two hosts, once between the hosts, and once in the reference.
        return 4 if self.case.dtype.itemsize <= 2 and not self.job.placement.cuda else 2 * self.size


def check(job, *cases, group=None):
    for case in cases:
        Call(job, case, group).start().finish()


def _join(pieces):
    return torch.cat([torch.atleast_1d(piece).contiguous() for piece in pieces])


def _coalesced(call, issue):
    # Without a device, torch collects the calls and hands them to a *_coalesced method.
    with dist._coalescing_manager(call.options["group"], async_ops=call.case.async_op) as manager:
        for piece in range(3):
            issue(call, 5 * piece, call.rows(piece) if piece else None)
    return manager


def all_reduce(call, piece=0, rows=None):
    tensor = call.output(call.reduced(piece, rows), call.values(call.rank, piece, rows))
    return dist.all_reduce(tensor, **call.reduction)


def all_reduce_coalesced(call):
    pieces = [(0, None), (1, call.rows(1)), (2, call.rows(2))]
    tensors = [call.output(call.reduced(*piece), call.values(call.rank, *piece)) for piece in pieces]
    return dist.all_reduce_coalesced(tensors, **call.reduction)


def reduce(call):
    own = call.values(call.rank)
    tensor = call.output(call.reduced(), own) if call.is_root else call.input(own)
    return dist.reduce(tensor, group_dst=call.root, **call.reduction)


def reduce_scatter(call, rows=lambda rank: None):
    inputs = [call.input(call.values(call.rank, rank, rows(rank))) for rank in call.ranks]
    return dist.reduce_scatter(
        call.output(call.reduced(call.rank, rows(call.rank))), inputs, **call.reduction
    )


def reduce_scatter_tensor(call, piece=0, rows=None):
    whole = call.input(_join(call.values(call.rank, piece + rank, rows) for rank in call.ranks))
    return reduce_scatter_single(call.output(call.reduced(piece + call.rank, rows)), whole, **call.reduction)


def broadcast(call):
    values = call.values(call.root)
    tensor = call.input(values) if call.is_root else call.output(values)
    return dist.broadcast(tensor, group_src=call.root, **call.options)


def all_gather(call, rows=lambda rank: None):
    outputs = [call.output(call.values(rank, 0, rows(rank))) for rank in call.ranks]
    return dist.all_gather(outputs, call.input(call.values(call.rank, 0, rows(call.rank))), **call.options)


def all_gather_tensor(call, piece=0, rows=None):
    whole = call.output(_join(call.values(rank, piece, rows) for rank in call.ranks))
    return all_gather_single(whole, call.input(call.values(call.rank, piece, rows)), **call.options)


def all_gather_coalesced(call):
    pieces = [(0, None), (1, call.rows(1))]
    outputs = [[call.output(call.values(rank, *piece)) for piece in pieces] for rank in call.ranks]
    inputs = [call.input(call.values(call.rank, *piece)) for piece in pieces]
    return dist.all_gather_coalesced(outputs, inputs, **call.options)


def gather(call, rows=lambda rank: None):
    pieces = [call.values(rank, 0, rows(rank)) for rank in call.ranks]
    outputs = list(map(call.output, pieces)) if call.is_root else None
    return dist.gather(call.input(pieces[call.rank]), outputs, group_dst=call.root, **call.options)


def scatter(call, rows=lambda rank: None):
    pieces = [call.values(rank, 0, rows(rank)) for rank in call.ranks]
    inputs = list(map(call.input, pieces)) if call.is_root else None
    return dist.scatter(call.output(pieces[call.rank]), inputs, group_src=call.root, **call.options)


def _transfers(call, uneven):
    def piece(source, target):
        return call.values(source, target, call.rows(source, target) if uneven else None)

    return [piece(call.rank, rank) for rank in call.ranks], [piece(rank, call.rank) for rank in call.ranks]


def all_to_all(call, uneven=False):
    sent, received = _transfers(call, uneven)
    return dist.all_to_all(list(map(call.output, received)), list(map(call.input, sent)), **call.options)


def all_to_all_single(call, uneven=False):
    sent, received = _transfers(call, uneven)
    splits = [[len(piece) for piece in side] if uneven else None for side in (received, sent)]
    output, input = call.output(_join(received)), call.input(_join(sent))
    return dist.all_to_all_single(output, input, *splits, **call.options)


REDUCTIONS = {
    "all_reduce": all_reduce,
    "all_reduce_coalesced": all_reduce_coalesced,
    "all_reduce_managed": lambda call: _coalesced(call, all_reduce),
    "reduce": reduce,
    "reduce_scatter": reduce_scatter,
    "reduce_scatter_uneven": lambda call: reduce_scatter(call, call.rows),
    "reduce_scatter_tensor": reduce_scatter_tensor,
    "reduce_scatter_managed": lambda call: _coalesced(call, reduce_scatter_tensor),
}
MOVES = {
    "broadcast": broadcast,
    "all_gather": all_gather,
    "all_gather_uneven": lambda call: all_gather(call, call.rows),
    "all_gather_tensor": all_gather_tensor,
    "all_gather_coalesced": all_gather_coalesced,
    "all_gather_managed": lambda call: _coalesced(call, all_gather_tensor),
    "gather": gather,
    "gather_uneven": lambda call: gather(call, call.rows),
    "scatter": scatter,
    "scatter_uneven": lambda call: scatter(call, call.rows),
    "all_to_all": all_to_all,
    "all_to_all_uneven": lambda call: all_to_all(call, uneven=True),
    "all_to_all_single": all_to_all_single,
    "all_to_all_single_uneven": lambda call: all_to_all_single(call, uneven=True),
}
FORMS = REDUCTIONS | MOVES
ROOTED = ("reduce", "broadcast", "gather_uneven", "scatter_uneven")
# One form for each algorithm.
PRIMITIVES = (
    *ROOTED,
    "all_reduce",
    "reduce_scatter_uneven",
    "all_gather_uneven",
    "all_to_all_single_uneven",
)


def takes_complex_as_is(form):
    """The other forms call view_as_real, which rules out products and lazy conjugates."""
    return form.startswith(("reduce", "gather"))
