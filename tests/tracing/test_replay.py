"""Every form of collective replays as eager runs: traced, frozen, and loaded by another job."""

import functools
import traceback

import pytest
import torch

from tests.torchscript import needs_torchscript

from .cases import CASES, DIFFERENTIABLE, NOT_ON_GLOO
from .jobs import BACKEND, Calls, loaded, run_job, sample, saved

pytestmark = needs_torchscript

JOBS = sorted({(BACKEND, 3), ("gloo", 2)})


def observe(function, x, gradient):
    """The result, the gradient, and the c10d ops that ran, in order."""
    x = x.clone().requires_grad_(gradient)
    with torch.autograd.profiler.profile() as profile:
        y = function(x) + 0
        if gradient:
            y.square().sum().backward()
    # The raw events, since building `function_events` takes longer than all the rest.
    events = [event for event in profile.kineto_results.events() if event.name().startswith("c10d::")]
    return y.detach(), x.grad, [event.name() for event in sorted(events, key=lambda event: event.start_ns())]


def compare(name, replays, rank):
    # The executor profiles a graph on its first run, and optimises it from the second.
    for seed in (1, 2, 3):
        x, gradient = sample(rank, seed), name in DIFFERENTIABLE
        *expected, expected_ops = observe(CASES[name], x, gradient)
        for stage, replay in replays.items():
            *found, ops = observe(replay, x, gradient)
            torch.testing.assert_close(found, expected, msg=lambda text, stage=stage: f"{stage}: {text}")
            assert ops == expected_ops, stage


def names_on(backend):
    return [name for name in CASES if backend != "gloo" or name not in NOT_ON_GLOO]


def each_case(backend, step):
    """Runs the cases in one job. The first failure ends it, as the ranks may then be out of step."""
    results = {}
    for name in names_on(backend):
        try:
            results[name] = step(name)
        except Exception:
            raise AssertionError(f"in {name}:\n{traceback.format_exc()}") from None
    return results


@functools.cache
def traced_files(backend, world_size):
    def body(rank):
        def step(name):
            # Ones, so that the tensors gathered while tracing are equal: saving merges equal constants.
            traced = torch.jit.trace(Calls(CASES[name]).eval(), torch.ones(6, 4))
            frozen = torch.jit.freeze(traced)
            files = {"loaded": saved(traced), "frozen and loaded": saved(frozen)}
            compare(name, {"traced": traced, "frozen": frozen}, rank)
            return files

        return each_case(backend, step)

    return run_job(body, world_size, backend)


@pytest.mark.parametrize(("backend", "world_size"), JOBS)
def test_traced_and_frozen_graphs_replay_as_eager(backend, world_size):
    for files in traced_files(backend, world_size):
        assert list(files) == names_on(backend)


@pytest.mark.parametrize(("backend", "world_size"), JOBS)
def test_saved_graphs_replay_as_eager_in_a_new_job(backend, world_size):
    files = traced_files(backend, world_size)

    def body(rank):
        def step(name):
            compare(name, {stage: loaded(data) for stage, data in files[rank][name].items()}, rank)

        return list(each_case(backend, step))

    assert run_job(body, world_size, backend) == [names_on(backend)] * world_size
