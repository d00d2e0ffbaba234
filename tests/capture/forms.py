"""The forms that tracing is tested on, and more. Each takes a 6x4 tensor."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

from tests.tracing import cases
from tests.tracing.cases import empties, neighbours, reduced, size

# torch's own compilers refuse these, whatever the collectives in them.
_REFUSED_BY_TORCH = {
    "nn_functional",
    "nn_functional_lists",
    "other_functional_forms",
    "preallocated_outputs",
    "unused_results",
}
FORMS = {name: form for name, form in cases.CASES.items() if name not in _REFUSED_BY_TORCH}
NOT_ON_GLOO = cases.NOT_ON_GLOO | {"strided_views", "stacked_and_overlapping_tensors", "float8"}
GROUPS = {}
_TIMEOUT = timedelta(minutes=5)


def make_groups():
    GROUPS.update(ends=dist.new_group([0, size() - 1]), second=dist.new_group([1]))


def form(function):
    FORMS[function.__name__] = function
    return function


@form
def results_that_go_unused(x):
    dist.barrier()
    reduced(x)
    reduced(x)
    dist.all_gather(empties(x), x)
    dist.broadcast(x * 2, 0, async_op=True).wait()
    funcol.all_reduce(x, "sum", dist.group.WORLD)
    return x


@form
def subgroups(x):
    y, ends = x.clone(), GROUPS["ends"]
    dist.all_reduce(y, group=ends)
    dist.broadcast(y[0], size() - 1, group=ends)
    dist.barrier(ends)
    if dist.get_rank() == 0:
        dist.send(y * 2, group=ends, group_dst=1)
    elif dist.get_rank() == size() - 1:
        dist.recv(y, group=ends)
    dist.all_reduce(y, group=GROUPS["second"])
    return y


@form
def strided_views(x):
    y, table = x.clone(), x.new_zeros(6, size())
    dist.all_reduce(y[:, 1])
    dist.broadcast(y.T[2:], 1)
    dist.all_gather([table[:, rank] for rank in range(size())], x[:, 0], async_op=True).wait()
    return torch.cat([y, table], 1)


@form
def stacked_and_overlapping_tensors(x):
    stacked, y = x.new_zeros(size(), 6, 4), torch.empty_like(x)
    stacked[dist.get_rank()] = x
    dist.all_gather_into_tensor(stacked, stacked[dist.get_rank()])
    dist.reduce_scatter_tensor(y, stacked)
    return y


@form
def scalars_and_empty_tensors(x):
    parts = empties(x[0, 0])
    dist.all_gather(parts, reduced(x[0, 0]))
    dist.broadcast(reduced(x[:0]), 0)
    return torch.stack(parts)


@form
def float8(x):
    y = x.to(torch.float8_e4m3fn)
    dist.broadcast(y, 1)
    return y.float()


@form
def works_waited_for_out_of_order_and_twice(x):
    y, z = x.clone(), torch.empty_like(x)
    left, right = neighbours()
    works = [dist.all_reduce(y, async_op=True), dist.irecv(z, left), dist.isend(x, right)]
    works.append(dist.barrier(async_op=True))
    for work in reversed(works):
        if isinstance(work, dist.Work):
            work.wait(_TIMEOUT)
    works[0].wait()
    dist.all_reduce_coalesced([y, z], async_op=True).wait()
    return y + z
