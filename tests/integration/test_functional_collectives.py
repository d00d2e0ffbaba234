import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable

from tests.integration.training import CPU_ONLY, assert_ranks_learn, make_model, train
from tests.ranks import run_ranks

RANKS = 3


def data_of(rank):
    return torch.arange(6.0) * (rank + 1)


def communicate(tensor):
    group = dist.group.WORLD
    results = [
        functional.all_reduce(tensor, "avg", group),
        functional.broadcast(tensor, 1, group),
        functional.all_gather_tensor(tensor, 0, group),
        functional.reduce_scatter_tensor(tensor, "sum", 0, group),
        functional.all_to_all_single(tensor, None, None, group),
    ]
    return [result + 0 for result in results]  # Using a result waits for it.


@pytest.mark.parametrize("compiled", [False, True])
def test_results_are_those_of_plain_torch(compiled):
    def body(rank):
        function = (
            torch.compile(communicate, fullgraph=True, backend="aot_eager") if compiled else communicate
        )
        return function(data_of(rank))

    inputs = torch.stack([data_of(rank) for rank in range(RANKS)])
    for rank, results in enumerate(run_ranks(body, RANKS, env=CPU_ONLY)):
        mine = inputs.chunk(RANKS, dim=1)[rank]
        expected = [inputs.mean(0), inputs[1], inputs.flatten(), mine.sum(0), mine.flatten()]
        torch.testing.assert_close(results, expected)


@pytest.mark.parametrize(
    "gather",
    [
        pytest.param(
            lambda rows: functional.all_gather_tensor_autograd(rows, 0, dist.group.WORLD), id="functional"
        ),
        pytest.param(lambda rows: torch.cat(differentiable.all_gather(rows)), id="nn.functional"),
    ],
)
def test_training_through_a_differentiable_all_gather(gather):
    def body(rank):
        model = make_model()
        # Each rank runs the model on its rows, and takes the loss over everyone's.
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].chunk(RANKS)[rank])
        model.register_forward_hook(lambda _, inputs, output: gather(output))
        for parameter in model.parameters():
            parameter.register_hook(
                lambda gradient: functional.all_reduce(gradient, "avg", dist.group.WORLD) + 0
            )
        return train(model)

    assert_ranks_learn(train(make_model()), body, RANKS)
