"""A small training problem. A job that splits each batch over its ranks must learn what one process does."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tests.ranks import run_ranks
from torch_ext import group_info

STEPS = range(4)
ROWS = 24
WIDTH = 10
# Some of torch's helpers reach for a GPU whenever they see one.
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}


def make_model():
    """Three blocks, whose sizes three ranks do not divide."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Linear(16, WIDTH)) for _ in range(3))
    return nn.Sequential(*blocks)


def make_optimizer(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def batch(step, part=0, parts=1):
    inputs, targets = torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(step))
    return inputs.chunk(parts)[part], targets.chunk(parts)[part]


def loss_of(model, inputs, targets):
    return nn.functional.mse_loss(model(inputs), targets)


def train(model, part=0, parts=1, *, optimizer=None, steps=STEPS):
    """Trains on one of `parts` equal parts of each batch, and returns the weights."""
    optimizer = optimizer or make_optimizer(model.parameters())
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, *batch(step, part, parts)).backward()
        optimizer.step()
    return weights_of(model)


def weights_of(model):
    wholes = (each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters())
    return [whole.detach().clone() for whole in wholes]


def assert_ranks_learn(expected, body, world_size, timeout=120, **tolerances):
    """`body(rank)` returns weights, which must be equal on all ranks and close to `expected`."""
    assert_all_match(run_ranks(body, world_size, env=CPU_ONLY, timeout=timeout), expected, **tolerances)


def assert_all_match(results, expected, **tolerances):
    torch.testing.assert_close(results[0], expected, **tolerances)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def calls_served():
    """The descriptions of the latest calls on the default group, which must be myext's."""
    return [operation.description for operation in group_info().recent]
