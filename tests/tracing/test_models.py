"""Whole models replay, and can be saved, with their autograd.Functions."""
# ruff: noqa: E501 - pinned output cannot be wrapped

import copy

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import torch_ext
from tests.torchscript import needs_torchscript

from .jobs import BACKEND, Calls, cause, loaded, run_job, sample, saved
from .models import MODELS, ClipLoss, ParallelMLP, ReduceInPlace, SumOverRanks

pytestmark = needs_torchscript


def trace_with_twin(model_class, rank):
    """A trace, and an eager model in the state that tracing left."""
    model = model_class()
    traced = torch.jit.trace(model, sample(rank, 0), check_trace=False)
    return traced, copy.deepcopy(model)


@pytest.mark.parametrize("model_class", MODELS)
def test_model_replays_with_eager_values_gradients_and_buffers(model_class):
    if model_class is ClipLoss and BACKEND == "gloo":
        pytest.skip("the gradient of all_gather needs an all_to_all, which gloo lacks")

    def body(rank):
        traced, eager = trace_with_twin(model_class, rank)
        for seed in (1, 2, 3):
            outcomes = []
            for model in (traced, eager):
                y = model(sample(rank, seed))
                trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
                outcomes.append((y, torch.autograd.grad(y.sin().sum(), trained), model.state_dict()))
            torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)

    run_job(body, 2)


@pytest.mark.parametrize("model_class", MODELS)
def test_model_with_inlined_functions_is_saved_and_frozen_for_inference(model_class):
    def body(rank):
        with torch_ext.trace_options(inline_functions=True):
            traced, eager = trace_with_twin(model_class, rank)
        replays = [loaded(saved(traced)), torch.jit.freeze(loaded(saved(traced)).eval())]
        with torch.no_grad():
            for seed in (1, 2, 3):
                expected = eager(sample(rank, seed))
                for replay in replays:
                    torch.testing.assert_close(replay(sample(rank, seed)), expected)

    run_job(body, 2)


def test_backward_through_an_inlined_function_raises():
    with torch_ext.dry_run(world_size=2):
        with torch_ext.trace_options(inline_functions=True):
            traced = torch.jit.trace(ParallelMLP(), sample(0, 0))
        with pytest.raises(RuntimeError) as error:
            loaded(saved(traced))(sample(0, 1)).sum().backward()
    assert_expected_inline(
        cause(error),
        """myext: cannot backpropagate through ReduceInPlace: it was traced with inline_functions=True, which keeps its forward only""",
    )


def test_functions_are_inlined_only_inside_the_block():
    with torch_ext.dry_run(world_size=2):
        with torch_ext.trace_options(inline_functions=True):
            x = torch.ones(1, requires_grad=True)
            SumOverRanks.apply(x).backward()
        traced = torch.jit.trace(ParallelMLP(), sample(0, 0))
    assert x.grad == 2
    assert len(traced.inlined_graph.findAllNodes("prim::PythonOp")) == 2


class MeanInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.mul_(3)
        dist.all_reduce(x)
        return x.div_(dist.get_world_size())


def test_a_buffer_that_a_function_reduces_is_still_updated_afterwards():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.ones(1))

        def forward(self, x):
            ReduceInPlace.apply(self.count)
            return x * self.count.add_(1)

    with torch_ext.dry_run(world_size=2):
        traced = torch.jit.trace(Counter(), torch.ones(1), check_trace=False)
        assert [traced(torch.ones(1)).item() for _ in range(2)] == [7, 15]


def test_arithmetic_around_a_collective_in_a_function_runs_once():
    def body(rank):
        traced = torch.jit.trace(Calls(lambda x: MeanInPlace.apply(x + 1)), sample(rank, 0))
        return traced(sample(rank, 1))

    expected = 3 * (sample(0, 1) + sample(1, 1) + 2) / 2
    torch.testing.assert_close(run_job(body, 2), [expected, expected])
