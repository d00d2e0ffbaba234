"""Known values travel between ranks. Others are guessed for a log, and refused for a shape."""

import json
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

import torch_ext
from tests.ranks import run_ranks

from .tools import marked_lines, plan_of, result_of, results_of


def exchange(rank):
    """Everything that a rank of three reads."""
    own, seen = torch.arange(6) + 10 * rank, []

    def after(call, output, *args, **kwargs):
        call(output, *args, **kwargs)
        seen.append([each.tolist() for each in output] if isinstance(output, list) else output.tolist())

    def empty(*shape):
        return torch.empty(shape, dtype=torch.int64)

    for op in ("SUM", "PRODUCT", "MIN", "MAX", "AVG", "BXOR"):
        after(dist.all_reduce, own.clone(), getattr(dist.ReduceOp, op))
    after(dist.reduce, own.float(), 1)
    after(dist.broadcast, own.clone().view(2, 3).t(), 2)
    after(dist.all_gather, [empty(peer + 1) for peer in range(3)], own[: rank + 1])
    after(dist.all_gather_into_tensor, empty(18), own)
    after(dist.reduce_scatter_tensor, empty(2), own)
    after(dist.reduce_scatter, empty(2), list(own.chunk(3)))
    after(dist.scatter, empty(2), list(own.chunk(3)) if rank == 1 else None, 1)
    after(dist.all_to_all, [empty(2) for _ in range(3)], list(own.chunk(3)))
    after(dist.all_to_all_single, empty(6), own)
    after(dist.all_to_all_single, empty(3 * (rank + 1)), own, [rank + 1] * 3, [1, 2, 3])
    table = empty(3, 6)
    dist.gather(own, list(table) if rank == 0 else None)
    seen.append(table[1:, ::2].tolist() if rank == 0 else None)
    seen.append(functional.all_reduce(own, "sum", dist.group.WORLD).tolist())

    work = dist.isend(own, (rank + 1) % 3)
    after(dist.recv, empty(6), (rank - 1) % 3)
    work.wait()
    own[1:3] = -1
    seen += [own[own > 0].tolist(), int(own.sum()), bool(own.any()), own.numpy().tolist(), f"{own[0]:03}"]

    objects, gathered, one = [{"from": rank}, "x" * rank], [None] * 3, [None]
    dist.broadcast_object_list(objects, 2)
    dist.all_gather_object(gathered, ("y" * 100 * rank, torch.tensor([rank, 0.5])))
    dist.scatter_object_list(one, ["a", "bb", "ccc"], 0)
    shapes = [None] * 3
    dist.all_gather_object(shapes, torch.randn(rank, 2).half().to("meta"))
    seen += [(each.shape, str(each.dtype), each.is_meta) for each in shapes]
    return [*seen, objects, [(text, tensor.tolist()) for text, tensor in gathered], one]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_ranks_read_what_real_ranks_do():
    real = json.loads(json.dumps(run_ranks(exchange, 3)))
    for ranks in ("all", [1]):
        plan, pretend = results_of(exchange, 3, ranks)
        assert (plan.problems, plan.guesses) == ([], [])
        assert [pretend.pop(each.rank) for each in plan.ranks] == [real[each.rank] for each in plan.ranks]


def test_only_the_ranks_whose_values_are_read_run_and_only_as_far_as_needed(capsys):
    def setup():
        print("setup", dist.get_rank())
        size, tokens = torch.tensor([dist.get_rank()]), torch.tensor(7.0)
        dist.broadcast(size, 5)
        dist.all_reduce(tokens)
        x = torch.randn(size.item(), 2) / tokens
        print("done", dist.get_rank())
        return lambda: x @ x.T

    assert torch_ext.plan(setup, 1024).ranks[0].flops["forward"] == 2 * 5 * 5 * 2
    assert capsys.readouterr().out.splitlines() == ["setup 0", "setup 5", "done 0"]


def test_a_long_chain_of_values():
    def step(rank):
        count = torch.zeros(())
        dist.all_reduce(count)
        for _ in range(1100):
            count += 1
        dist.all_reduce(count)
        return count.item()

    assert results_of(step)[1] == {0: 1100}


def test_memory_that_numpy_shares():
    def write():
        tensor, array = torch.zeros(2), np.zeros(2)
        shared = torch.from_numpy(array)
        before = shared + 1
        tensor.numpy()[1] = array[0] = 5
        return [each.tolist() for each in (tensor, before, shared + 1)]

    assert result_of(write) == write()


def test_random_draws_on_the_cpu_are_those_of_a_real_run():
    def draw():
        torch.manual_seed(3)
        own = torch.Generator().manual_seed(4)
        return [
            torch.randperm(9, generator=own).tolist(),
            torch.randint(99, (3,)).tolist(),
            torch.rand(()).item(),
        ]

    with torch.random.fork_rng(devices=[]):
        assert result_of(draw) == draw()


def average(loss):
    total = torch.tensor([loss.item(), (loss > 0).sum().item()], device="cuda")
    dist.all_reduce(total)
    return (total[0] / total[1]).item()


def stop_together(loss):
    flag = torch.zeros((), device="cuda")
    flag += (~loss.isfinite()).float()
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return flag.item() == 0


READS = [
    lambda loss: f"{loss:.1f} {loss.item():.2f} {float(loss)} {loss}" == "1.0 1.00 1.0 1.0",
    lambda loss: "%.1f %d %d" % (loss, loss.item(), (loss > 0).sum()) == "1.0 1 1",  # noqa: UP031
    lambda loss: f"{(loss > 0).sum().item():d} {loss!r}" == "1 tensor(1.)",
    lambda loss: json.dumps([round(0.0 + loss.item() / 4, 2), *loss[None].tolist()]) == "[0.25, 1.0]",
    lambda loss: (loss.expand(2).long().cpu().numpy() == [1, 2]).mean() == 0.5,
    lambda loss: np.mean([loss.item(), loss.detach().cpu().numpy()]) == 1,
    lambda loss: math.isfinite(loss) and not math.isnan(loss.item()) and math.exp(loss.item()) > 1,
    lambda loss: torch.isfinite(loss) and not torch.isnan(loss) and not loss.isinf() and loss == loss,
    lambda loss: loss.expand(999, 999).isfinite().all() and not loss.expand(999, 999).isnan().any(),
    lambda loss: torch.stack([loss, loss]).isnan().sum().item() == 0,
    lambda loss: 0.01 < loss < 1e4 and loss < torch.tensor(math.inf) and not loss.item() > 100,
    lambda loss: torch.allclose(loss, loss) and (torch.ones(2) * loss.item()).shape == (2,),
    lambda loss: torch.tensor([loss, loss]).shape == torch.tensor([(loss > 0).sum(), 3]).shape,
    lambda loss: 5 / (loss < 0).sum().item() > 0,
    average,
    stop_together,
]


def test_the_loss_may_be_read_in_any_spelling_and_no_peer_runs_for_it():
    def step(rank):
        loss = nn.Linear(2, 2).cuda()(torch.ones(2, device="cuda")).sum()
        dist.all_reduce(loss.detach())
        return [bool(read(loss)) for read in READS]

    plan, results = results_of(step, 1024, [0])
    assert results == {0: [True] * len(READS)}
    lines = {guess.split(",")[0] for guess in plan.guesses}
    assert lines >= {f"{__file__}:{read.__code__.co_firstlineno}" for read in READS[:-2]}
    assert plan.guesses[0] in str(plan)


def by_labels(logits, labels):
    """Shapes that follow from the labels alone."""
    keep, log_probs = labels > 1, logits[:, None].log_softmax(2)
    lengths = torch.tensor([6]), keep.sum()[None].cpu()
    return [
        logits[keep],
        logits[keep, :2],
        logits[:, keep[:4]],
        logits[keep[:, None].expand(6, 4)],
        logits[keep, logits[0].argmax()[None]],
        logits[labels < 0],
        logits.masked_select(keep[:, None]),
        labels.bincount(logits[:, 0].detach(), minlength=2),
        *logits.tensor_split(labels[1:3].cpu()),
        nn.functional.ctc_loss(log_probs, labels[keep][None], *lengths, reduction="none"),
        nn.functional.ctc_loss(log_probs, labels[keep][None], [6], [3]),
        nn.functional.ctc_loss(
            log_probs[:, 0], labels[keep], *(each[0] for each in lengths), reduction="none"
        ),
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_known_labels_may_select_from_unknown_activations(device):
    def step(device):
        logits = torch.randn(6, 4, device=device, requires_grad=True)
        results = by_labels(logits, torch.tensor([0, 2, 3, 1, 0, 3], device=device))
        assert {each.device for each in results} == {logits.device}
        sum(each.sum() for each in results).backward()
        with pytest.raises(IndexError):
            logits[torch.tensor([True, False])]
        return [[list(each.shape), str(each.dtype)] for each in (*results, logits.grad)]

    plan, results = results_of(lambda rank: step(device))
    assert (results[0], plan.guesses) == (step("cpu"), [])


def test_a_lazy_module_is_refused_with_the_cure():
    with pytest.raises(NotImplementedError, match=r"test_values\.py.*lazy module.*Give it its sizes"):
        plan_of(lambda rank: nn.LazyLinear(2), 1)


def received():
    x = torch.zeros(3) if dist.get_rank() == 0 else torch.randn(3)
    dist.broadcast(x, 1)
    return x


def overwritten_in_part():
    x = torch.zeros(3)
    x[1] = torch.randn(())
    return x


def pickled():
    objects = [torch.randn(3) if dist.get_rank() else None]
    dist.broadcast_object_list(objects, 1)
    return objects[0].view(3)


def running_mean():
    norm = nn.BatchNorm1d(3)
    norm(torch.randn(2, 3))
    return norm.running_mean


def computed():
    return nn.Linear(3, 3)(torch.ones(3)).detach()


USES = [
    lambda x: x[x > 0],  # here
    lambda x: range(int(x.sum())),  # here
    lambda x: int(x.sum().item()),  # here
    lambda x: range(x.long().sum().item() + 1),  # here
    lambda x: x[: x.long().sum().item()],  # here
    lambda x: x[: x.long().sum()],  # here
    lambda x: torch.zeros(x.long().sum()),  # here
    lambda x: torch.zeros(2, x.long().sum().item()),  # here
    lambda x: torch.arange(x.long().sum().item()),  # here
    lambda x: torch.arange(x.sum()),  # here
    lambda x: torch.ones(9).split(x.long().tolist()),  # here
    lambda x: torch.ones(9).split(x.long().numpy().tolist()),  # here
    lambda x: torch.ones(1).repeat_interleave(torch.tensor([x.long().sum().item()])),  # here
    lambda x: torch.ones(3).masked_select(x > 0),  # here
    lambda x: torch.ones(9).tensor_split(x.long()),  # here
    lambda x: x.long().bincount(torch.ones(3)),  # here
    lambda x: x.nonzero(),  # here
    lambda x: x.unique(),  # here
    lambda x: x.repeat_interleave(x.long()),  # here
    lambda x: nn.utils.rnn.pack_padded_sequence(torch.ones(3, 3), x.long()),  # here
]
UNKNOWN = (
    lambda: torch.randn(3),
    lambda: torch.empty(3),
    received,
    pickled,
    overwritten_in_part,
    running_mean,
)


def test_a_shape_that_depends_on_an_unknown_value_is_refused():
    cases = [*((computed, use) for use in USES), *((make, USES[0]) for make in UNKNOWN)]

    def refusal(make, use):
        try:
            use(make())
        except Exception as error:
            return str(error)

    _, results = results_of(lambda rank: [refusal(*case) for case in cases], 2, [0])
    for (make, use), text in zip(cases, results[0], strict=True):
        assert f"{marked_lines(use)[0]}, from" in str(text) and "the value of a fake tensor" in text, (
            make,
            text,
            marked_lines(use),
        )
    with pytest.raises(RuntimeError, match=f"{marked_lines(USES[0])[0]}.* depends on the value of a fake"):
        plan_of(lambda rank: USES[0](computed()), 1)
