import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.integration.training import (
    CPU_ONLY,
    STEPS,
    WIDTH,
    assert_ranks_learn,
    batch,
    calls_served,
    loss_of,
    make_model,
    make_optimizer,
    train,
    weights_of,
)
from tests.ranks import run_ranks

RANKS = 3


@pytest.mark.parametrize(
    "options",
    [{}, {"bucket_cap_mb": 0.001}, {"static_graph": True}, {"gradient_as_bucket_view": True}],
    ids=lambda options: "".join(options) or "defaults",
)
def test_options(options):
    def body(rank):
        return train(DDP(make_model(), **options), rank, RANKS)

    assert_ranks_learn(train(make_model()), body, RANKS)


def test_every_rank_starts_from_the_weights_of_rank_0():
    def body(rank):
        model = make_model()
        model[0][0].weight.data += rank
        return train(DDP(model), rank, RANKS)

    assert_ranks_learn(train(make_model()), body, RANKS)


class Experts(nn.Module):
    """Sends each third of a batch to an expert of its own. The fourth expert is never used."""

    def __init__(self, used):
        super().__init__()
        self.experts = make_model().append(nn.Linear(WIDTH, WIDTH))
        self.used = used

    def forward(self, inputs):
        parts = zip(self.used, inputs.chunk(len(self.used)), strict=True)
        return torch.cat([self.experts[index](part) for index, part in parts])


def test_find_unused_parameters_when_each_rank_uses_others():
    def body(rank):
        return train(DDP(Experts(used=[rank]), find_unused_parameters=True), rank, RANKS)

    assert_ranks_learn(train(Experts(used=range(RANKS))), body, RANKS)


def test_no_sync_accumulates_without_communicating():
    def body(rank):
        model = DDP(make_model())
        optimizer = make_optimizer(model.parameters())
        for step in STEPS:
            optimizer.zero_grad()
            with model.no_sync():
                loss = loss_of(model, *batch(step, rank, 2 * RANKS)) / 2
                before = calls_served()
                loss.backward()
                assert calls_served() == before
            (loss_of(model, *batch(step, RANKS + rank, 2 * RANKS)) / 2).backward()
            optimizer.step()
        return weights_of(model)

    assert_ranks_learn(train(make_model()), body, RANKS)


class SparseLookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = make_model()
        self.table = nn.Embedding(50, WIDTH, sparse=True)

    def forward(self, inputs):
        return self.head(self.table(inputs[:, 0].abs().mul(10).long()))


def test_sparse_embeddings():
    def body(rank):
        model = SparseLookup()
        weights = train(DDP(model), rank, RANKS)
        assert model.table.weight.grad.is_sparse
        return weights

    assert_ranks_learn(train(SparseLookup()), body, RANKS)


def test_join_with_uneven_inputs():
    steps_of_rank = [2, 5, 3]

    def body(rank):
        model = DDP(make_model())
        with model.join():
            train(model, rank, RANKS, steps=range(steps_of_rank[rank]))
        return weights_of(model)

    model = make_model()
    optimizer = make_optimizer(model.parameters())
    for step in range(max(steps_of_rank)):
        optimizer.zero_grad()
        active = [rank for rank in range(RANKS) if step < steps_of_rank[rank]]
        (sum(loss_of(model, *batch(step, rank, RANKS)) for rank in active) / RANKS).backward()
        optimizer.step()
    assert_ranks_learn(weights_of(model), body, RANKS)


def test_fp16_hook():
    def body(rank):
        model = DDP(make_model())
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        weights = train(model, rank, RANKS)
        assert "all_reduce SUM float16" in calls_served()[-1]
        return weights

    assert_ranks_learn(train(make_model()), body, RANKS, rtol=0, atol=2e-4)


def test_powersgd_hook():
    def train_compressed(part, parts):
        model = DDP(make_model())
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        weights = train(model, part, parts, steps=range(6))
        assert state.compression_stats()[0] > 1
        return weights

    # PowerSGD is lossy but linear, so a job learns what one process with the same hook does.
    [expected] = run_ranks(lambda rank: train_compressed(0, 1), 1, backend="gloo", env=CPU_ONLY)
    assert_ranks_learn(expected, lambda rank: train_compressed(rank, RANKS), RANKS)


@pytest.mark.parametrize("bucket_view", [False, True])
def test_zero_redundancy_optimizer(bucket_view):
    def body(rank):
        model = DDP(make_model())
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, parameters_as_bucket_view=bucket_view, lr=0.1, momentum=0.9
        )
        weights = train(model, rank, RANKS, optimizer=optimizer)
        optimizer.consolidate_state_dict(to=0)
        if rank == 0:
            assert len(optimizer.state_dict()["state"]) == len(weights)
        return weights

    assert_ranks_learn(train(make_model()), body, RANKS)


class Wrapper(nn.Module):
    """Inside DDP, dynamo compiles only a forward that is not torch's own."""

    def __init__(self):
        super().__init__()
        self.model = make_model()

    def forward(self, inputs):
        return self.model(inputs)


def test_torch_compile():
    def body(rank):
        weights = train(torch.compile(DDP(Wrapper())), rank, 2)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
        return weights

    assert_ranks_learn(train(make_model()), body, 2, timeout=500)
