"""One small function per way of calling a collective. Each takes a 6x4 tensor, at 2 or 3 ranks."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as dist_nn
from torch.distributed import ReduceOp, all_gather

CASES = {}
NOT_ON_GLOO = set()
DIFFERENTIABLE = set()


def case(function=None, *, gloo=True, gradient=False):
    if function is None:
        return lambda function: case(function, gloo=gloo, gradient=gradient)
    CASES[function.__name__] = function
    if not gloo:
        NOT_ON_GLOO.add(function.__name__)
    if gradient:
        DIFFERENTIABLE.add(function.__name__)
    return function


def size():
    return dist.get_world_size()


def neighbours():
    return (dist.get_rank() - 1) % size(), (dist.get_rank() + 1) % size()


def empties(x):
    return [torch.empty_like(x) for _ in range(size())]


def multiples(x):
    return [x * (index + 1) for index in range(size())]


def reduced(x, *args, **kwargs):
    x = x.clone()
    dist.all_reduce(x, *args, **kwargs)
    return x


@case(gradient=True)
def all_reduce(x):
    return reduced(x * 2) * x


DYNAMO_READS_RED_OP_TYPE = not torch.__version__.startswith("2.12.")


@case
def every_reduce_op_spelling(x):
    ops = [ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp(ReduceOp.MAX)]
    ops.append(ReduceOp.RedOpType.SUM if DYNAMO_READS_RED_OP_TYPE else ReduceOp.SUM)
    bitwise = [reduced((x * 100).long(), op=op) for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)]
    return torch.stack([reduced(x, op) for op in ops] + [result.float() for result in bitwise])


@case(gloo=False)
def average_and_premultiplied_sum(x):
    by_number, by_tensor = dist._make_nccl_premul_sum(0.3), dist._make_nccl_premul_sum(x[0, :1].clone())
    return torch.stack([reduced(x, op) for op in (ReduceOp.AVG, by_number, by_tensor)])


@case
def complex_all_reduce(x):
    z = torch.complex(x, x * 2)
    dist.all_reduce(z)
    return z.abs()


@case
def all_reduce_coalesced(x):
    a, b = x * 2, x[0] + 1
    dist.all_reduce_coalesced([a, b])
    return a + b


@case
def coalescing_manager(x):
    a, b = x * 2, x[0] + 1
    with dist._coalescing_manager(async_ops=True) as manager:
        dist.all_reduce(a)
        dist.all_reduce(b)
    manager.wait()
    return a + b


@case(gloo=False)
def coalescing_manager_with_device(x):
    a, b = x * 2, x[0] + 1
    with dist._coalescing_manager(device=x.device, async_ops=True) as manager:
        dist.all_reduce(a)
        dist.all_reduce(b)
    manager.wait()
    return a + b


@case
def reduce(x):
    y = x.clone()
    dist.reduce(y, dst=1, op=ReduceOp.MAX)
    return y if dist.get_rank() == 1 else x + 1


@case
def broadcast(x):
    y = x + 1
    dist.broadcast(y, src=1)
    return y


@case
def all_gather_imported_early(x):
    parts = empties(x)
    all_gather(parts, x)
    return torch.cat(parts)


@case(gradient=True)
def all_gather_keeping_own_gradient(x):
    parts = [torch.zeros_like(x) for _ in range(size())]
    dist.all_gather(parts, x)
    parts[dist.get_rank()] = x
    return torch.cat(parts) @ x.T


@case(gloo=False)
def uneven_all_gather(x):
    parts = [x.new_empty(rank + 1, 4) for rank in range(size())]
    dist.all_gather(parts, x[: dist.get_rank() + 1])
    return torch.cat(parts)


@case
def all_gather_into_tensor(x):
    gathered = x.new_empty(size() * x.shape[0], 4)
    dist.all_gather_into_tensor(gathered, x)
    return gathered


@case
def all_gather_coalesced(x):
    parts = [[torch.empty_like(x), torch.empty_like(x[0])] for _ in range(size())]
    dist.all_gather_coalesced(parts, [x, x[1]])
    return torch.cat([a + b for a, b in parts])


@case
def coalesced_tensor_forms(x):
    gathered = [x.new_empty(size() * 6, 4), x.new_empty(size() * 4)]
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(gathered[0], x)
        dist.all_gather_into_tensor(gathered[1], x[0])
    scattered = [torch.empty_like(x), torch.empty_like(x[0])]
    with dist._coalescing_manager():
        dist.reduce_scatter_tensor(scattered[0], gathered[0])
        dist.reduce_scatter_tensor(scattered[1], gathered[1])
    return scattered[0] + scattered[1]


@case
def gather(x):
    parts = empties(x) if dist.get_rank() == 1 else None
    dist.gather(x, parts, dst=1)
    return torch.cat(parts) if parts else x + 1


if hasattr(dist, "gather_single"):

    @case(gloo=False)
    def gather_single(x):
        gathered = x.new_empty(size() * 6, 4) if dist.get_rank() == 1 else None
        dist.gather_single(x, gathered, dst=1)
        return x + 1 if gathered is None else gathered


@case
def scatter(x):
    y = torch.empty_like(x)
    dist.scatter(y, multiples(x) if dist.get_rank() == 1 else None, src=1)
    return y


@case
def reduce_scatter(x):
    y = torch.empty_like(x)
    dist.reduce_scatter(y, multiples(x))
    return y


@case
def reduce_scatter_tensor(x):
    y = x.new_empty(6 // size(), 4)
    dist.reduce_scatter_tensor(y, x, op=ReduceOp.MAX)
    return y


@case(gloo=False)
def all_to_all(x):
    parts = empties(x)
    dist.all_to_all(parts, multiples(x))
    return torch.cat(parts)


@case
def all_to_all_single(x):
    even, uneven = torch.empty_like(x), x.new_empty(size() * (dist.get_rank() + 1), 4)
    dist.all_to_all_single(even, x)
    sent = list(range(1, size() + 1))
    dist.all_to_all_single(uneven, x[: sum(sent)], [dist.get_rank() + 1] * size(), sent)
    return torch.cat([even, uneven])


@case
def send_and_recv(x):
    y = torch.zeros_like(x)
    if dist.get_rank() == 0:
        dist.send(x * 2, 1, tag=7)
        dist.recv(y, tag=8)
    elif dist.get_rank() == 1:
        dist.recv(y, 0, tag=7)
        dist.send(x * 3, 0, tag=8)
    return y + x


@case
def ring_that_receives_first(x):
    (left, right), y = neighbours(), torch.empty_like(x)
    works = [dist.irecv(y, left), dist.isend(x, right)]
    for work in works:
        work.wait()
    return y


@case
def batched_ring(x):
    (left, right), y = neighbours(), torch.empty_like(x)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, y, left), dist.P2POp(dist.isend, x, right)]):
        work.wait()
    return y * 2


@case
def async_collective_that_must_overlap(x):
    """Rank 1 joins the all_reduce only after a message that rank 0 sends between its start and its wait."""
    y, token = x.clone(), x[0].clone()
    if dist.get_rank() == 1:
        dist.recv(token, 0)
    work = dist.all_reduce(y, async_op=True)
    if dist.get_rank() == 0:
        dist.send(token, 1)
    work.wait()
    return y + token


@case
def future_and_polling(x):
    y, z = x.clone(), x * 2
    halved = dist.all_reduce(y, async_op=True).get_future().then(lambda done: done.value()[0] / 2)
    work = dist.all_reduce(z, async_op=True)
    while not work.is_completed():
        pass
    return halved.wait() + z


@case
def group_methods(x):
    world, y, parts = dist.group.WORLD, x.clone(), empties(x)
    world.allreduce([y]).wait()
    world.allgather([parts], [y + x]).wait()
    world.broadcast(y, 1).wait()
    world.barrier().wait()
    return torch.cat([y, *parts])


@case
def unused_results(x):
    dist.barrier()
    reduced(x)
    reduced(x)
    dist.all_gather(empties(x), x)
    funcol.all_reduce(x, "sum", dist.group.WORLD).wait()
    return x + 1


@case
def monitored_barrier(x):
    dist.group.WORLD.monitored_barrier(wait_all_ranks=True)
    return x + 1


@case
def writes_through_views(x):
    base = x.clone()
    row, before = base[1], base.sum()
    dist.all_reduce(base[:2])
    table = x.new_zeros(size(), 4)
    dist.all_gather(list(table.unbind()), x[0])
    return torch.cat([base, row[None], table]) + before * base.sum()


@case
def literals(x):
    count, longs, table = (
        torch.tensor([1.0 + dist.get_rank()]),
        torch.LongTensor([3]),
        torch.tensor([1.0, 1.0]),
    )
    for tensor in (count, longs, table[:1]):
        dist.all_reduce(tensor)
    ones = torch.ones(1)
    dist.all_reduce(ones)
    return x / count + longs.sum() + table.sum() + ones


_PREALLOCATED = [torch.zeros(4) for _ in range(3)]


@case
def preallocated_outputs(x):
    parts = _PREALLOCATED[: size()]
    dist.all_gather(parts, x[0])
    return torch.stack(parts)


@case(gradient=True)
def functional(x):
    world = dist.group.WORLD
    gathered = funcol.all_gather_tensor(funcol.all_reduce(x, "sum", world) * x, 0, world)
    scattered = funcol.reduce_scatter_tensor(gathered.sin(), "sum", 0, world)
    return funcol.all_to_all_single(scattered * x, [6 // size()] * size(), [6 // size()] * size(), world) * x


@case
def other_functional_forms(x):
    world = dist.group.WORLD
    a, b = funcol.all_reduce_coalesced([x, x[0]], "max", world)
    c = funcol.broadcast(x, 1, world).wait()
    d = x.clone()
    funcol.wait_tensor(torch.ops._c10d_functional.all_reduce_(d[0], "sum", world.group_name))
    e = funcol.all_to_all_single(x, None, None, world)
    wide = funcol.all_gather_tensor(x, 1, world)
    return a + b + c + d + e + funcol.reduce_scatter_tensor(wide.sin(), "sum", 1, world)


@case
def functional_result_returned(x):
    return funcol.all_reduce(x, "sum", dist.group.WORLD)


@case(gradient=True)
def nn_functional(x):
    world = dist.group.WORLD
    y = dist_nn.all_reduce(x, group=world) * x
    y = dist_nn.broadcast(y, 1, group=world) * x
    return dist_nn.all_to_all_single(torch.empty_like(y), y, group=world) * x


@case(gloo=False, gradient=True)
def nn_functional_lists(x):
    y = torch.stack(dist_nn.all_gather(x * x)).sum(0)
    y = dist_nn.reduce_scatter(torch.empty_like(y), multiples(y * x))
    y = dist_nn.scatter(multiples(y), src=0) * x
    return torch.cat(dist_nn.all_to_all(empties(y), multiples(y)))
