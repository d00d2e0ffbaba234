"""torch.compile: gradients, dynamic shapes, overlap, graph breaks and guards."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.exc import Unsupported
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.tracing.cases import neighbours, reduced
from tests.tracing.jobs import Calls, sample

from .tools import calls_made, compiled, ops_in, run_job


def shifted(x, source, destination):
    y = torch.empty_like(x)
    messages = [dist.P2POp(dist.isend, x.contiguous(), destination), dist.P2POp(dist.irecv, y, source)]
    for work in dist.batch_isend_irecv(messages):
        work.wait()
    return y


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return shifted(x, *neighbours())

    @staticmethod
    def backward(ctx, gradient):
        return reduced(shifted(gradient, *reversed(neighbours())))


def observe(function, x):
    """The result, the gradient and the number of calls."""
    x, before = x.clone().requires_grad_(), calls_made()
    y = function(x)
    y.square().sum().backward()
    return y.detach(), x.grad, calls_made() - before


def differentiated(x):
    saved_for_backward, viewed = x.exp(), x * 2
    dist.all_reduce(saved_for_backward)
    work = dist.broadcast(viewed[1:3], 0, async_op=True)
    twice = reduced(x) * x + reduced(x)
    work.wait()
    reduced(x * 3)
    return Shift.apply(saved_for_backward * viewed) + twice


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_gradients_and_the_calls_of_backward_are_eagers(backend):
    def body(rank):
        x = sample(rank, 0).double()
        torch.testing.assert_close(observe(compiled(differentiated, backend), x), observe(differentiated, x))

    run_job(body)


def test_a_checkpoint_keeps_what_was_received():
    def body(rank):
        def block(x):
            y = x.sin()
            (dist.recv if rank else dist.send)(y, 1 - rank)
            return y * x

        found = observe(compiled(lambda x: checkpoint(block, x, use_reentrant=False)), sample(rank, 0))
        torch.testing.assert_close(found, observe(block, sample(rank, 0)))

    run_job(body)


def test_one_graph_serves_all_sizes():
    def exchange(x):
        rows = x.shape[0] // 2
        even, uneven, parts = torch.empty_like(x), torch.empty_like(x), [x + 1, x + 2]
        work = dist.all_to_all_single(uneven, x, [rows] * 2, [rows] * 2, async_op=True)
        dist.all_to_all_single(even, x)
        dist.all_gather(parts, x)
        work.wait()
        return shifted(even + uneven * parts[1], *neighbours())

    def body(rank):
        counter = CompileCounterWithBackend("aot_eager")
        function = compiled(exchange, counter, dynamic=True)
        for shape in ((6, 4), (10, 5), (4, 7)):
            assert torch.equal(function(x := sample(rank, 0, shape)), exchange(x))
        return counter.frame_count

    assert run_job(body) == [1, 1]


def test_inductor_leaves_compute_between_a_call_and_its_wait_and_the_calls_in_order():
    def overlapped(x):
        first, second = reduced(x), x.clone()
        work = dist.broadcast(second, 0, async_op=True)
        product = x @ x.T
        work.wait()
        return (product @ reduced(second)) @ first.T

    def body(rank):
        found, [code] = run_and_get_code(compiled(overlapped, "inductor"), sample(rank, 0))
        torch.testing.assert_close(found, overlapped(sample(rank, 0)))
        return [line for line in code[code.index("def call(") :].splitlines() if "#" not in line]

    steps = ("functional.all_reduce", "myext_fx.start", "kernels.mm", "myext_fx.wait")
    for lines in run_job(body):
        order = [step for line in lines for step in steps if step in line and "assert" not in line]
        assert order == [*steps, "functional.all_reduce", "kernels.mm", "kernels.mm"]


def test_what_torch_captures_keeps_its_functional_collectives():
    def synchronous(x):
        gathered, parts = x.new_empty(12, 4), [x + 1, x + 2]
        dist.all_gather_into_tensor(gathered, reduced(x))
        dist.reduce_scatter_tensor(parts[0], gathered)
        dist.all_to_all_single(parts[1], parts[0])
        dist.all_gather(parts, x)
        return parts

    def body(rank):
        backend = AotEagerAndRecordGraphs()
        compiled(synchronous, backend)(sample(rank, 0))
        return ops_in(backend.graphs[0]), ops_in(backend.fw_graphs[0])

    gather = "all_gather_into_tensor"
    for ops in run_job(body)[0]:
        names = [op.split(".")[1] for op in ops if "functional" in op and "wait" not in op]
        assert names == ["all_reduce", gather, "reduce_scatter_tensor", "all_to_all_single", gather]
        assert not any("myext_fx.start" in op for op in ops)


def test_ddp_may_split_the_graph_between_a_call_and_its_wait():
    class Model(torch.nn.Sequential):
        def forward(self, x):
            mean = x.mean(0)
            work = dist.all_reduce(mean, async_op=True)
            for layer in self:
                x = layer(x)
            work.wait()
            return x * mean

    def body(rank):
        def gradient(wrap):
            torch.manual_seed(0)
            model = Model(*(torch.nn.Linear(600, 600) for _ in range(3)))
            replica = DistributedDataParallel(model, bucket_cap_mb=1)  # Once dropped, it reduces nothing.
            wrap(replica)(sample(rank, 0, (2, 600))).sum().backward()
            return model[0].weight.grad

        backend = AotEagerAndRecordGraphs()
        torch.testing.assert_close(gradient(torch.compile(backend=backend)), gradient(lambda model: model))
        return len(backend.graphs)

    assert min(run_job(body)) > 1


def waits_after_a_break(x):
    y = x * 2
    work = dist.all_reduce(y, async_op=True)
    torch._dynamo.graph_break()
    work.wait()
    return y


def breaks_inside_a_batch(x):
    y, z = x * 2, x * 3
    with dist._coalescing_manager():
        dist.all_reduce(y)
        torch._dynamo.graph_break()
        dist.all_reduce(z)
    return y + z


def relies_on_a_barrier(x):
    y = x * 2
    dist.all_reduce(y, async_op=True)
    dist.barrier()
    return y


def uses_the_senders_rank(x):
    y = torch.empty_like(x)
    work = dist.isend(x, 1 - dist.get_rank())
    source = dist.recv(y)
    work.wait()
    return y + source


def gathers_objects(x):
    ranks = [None, None]
    dist.all_gather_object(ranks, dist.get_rank())
    return x + sum(ranks)


def returns_its_work(x):
    y = x * 2
    return y, dist.all_reduce(y, async_op=True)


def returns_a_future(x):
    return dist.all_reduce(x * 2, async_op=True).get_future().then(lambda done: done.value()[0] + 1)


def test_what_does_not_fit_a_graph_is_left_to_eager():
    def body(rank):
        x = sample(rank, 0)
        for function in (
            waits_after_a_break,
            breaks_inside_a_batch,
            relies_on_a_barrier,
            uses_the_senders_rank,
            gathers_objects,
        ):
            assert torch.equal(torch.compile(function, backend="aot_eager")(x), function(x)), function
        y, work = torch.compile(returns_its_work, backend="aot_eager")(x)
        assert type(work) is dist.Work and work.wait() and torch.equal(y, reduced(x * 2))
        future = torch.compile(returns_a_future, backend="aot_eager")(x)
        assert torch.equal(future.wait(), y + 1)

    run_job(body)


def test_with_fullgraph_it_raises_and_says_why():
    def body(rank):
        for function, reason in (
            (relies_on_a_barrier, "not waited for in the same graph"),
            (returns_its_work, "not waited for in the same graph"),
            (uses_the_senders_rank, "recv from any source"),
            (lambda x: dist.gather(x, None, dst=rank), "must be specified on destination rank"),
        ):
            with pytest.raises(Unsupported, match=reason):
                compiled(function)(sample(rank, 0))
        with pytest.raises(RuntimeError, match="cannot capture barrier inside cond"):
            compiled(torch.cond)(
                torch.tensor(True), lambda x: dist.barrier() or x + 1, torch.sin, (torch.ones(1),)
            )
        return calls_made()

    assert run_job(body) == [0, 0]


def test_another_group_root_or_reduce_op_compiles_again():
    def call(x, group, root, op):
        y = x.clone()
        dist.reduce(y, root, op, group)
        dist.broadcast(y, root, group)
        return y

    def body(rank):
        function, x, alone = compiled(call), sample(rank, 0), [dist.new_group([0]), dist.new_group([1])][rank]
        sums, maxima = dist.ReduceOp.SUM, dist.ReduceOp.MAX
        for arguments in ((None, 0, sums), (None, 1, sums), (None, 0, maxima), (alone, rank, sums)):
            assert torch.equal(function(x, *arguments), call(x, *arguments)), arguments

    run_job(body)


def test_messages_that_were_prepared_outside_and_a_work_that_is_kept():
    def step(self, messages):
        self.works = dist.batch_isend_irecv(messages)
        for work in self.works:
            work.wait()

    def body(rank):
        function, owner = compiled(step), Calls(None)
        for value in (1, 5):
            sent, received = torch.tensor(value + rank), torch.tensor(0)
            function(
                owner, [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
            )
            assert received == value + 1 - rank and all(work.wait() for work in owner.works)

    run_job(body)
