"""Every form of collective under every tool. All forms go into one graph, since each capture is slow."""

import functools
import time

import pytest
import torch

from tests.tracing.jobs import Calls, sample

from .forms import FORMS, NOT_ON_GLOO, make_groups
from .tools import TOOLS, calls_made, run_job

JOBS = [*(("myext", tool) for tool in TOOLS), ("gloo", "make_fx")]


def names_on(backend):
    return [name for name in FORMS if backend != "gloo" or name not in NOT_ON_GLOO]


@functools.cache
def outcome(backend, tool):
    """For each rank: pairs of eager's results and the captured ones, and the number of calls that each made.

    Each rank in turn replays against a peer that runs eagerly, and is late for every form. The backend then
    refuses a call that is not the one that eager makes at that point.
    """

    def body(rank):
        def all_forms(x):
            return {name: FORMS[name](x) for name in names_on(backend)}

        def late(x):
            return {name: time.sleep(0.002) or FORMS[name](x) + 0 for name in names_on(backend)}

        def counting(function, *arguments):
            before = calls_made() if backend == "myext" else 0
            return function(*arguments), calls_made() - before if backend == "myext" else 0

        make_groups()
        captured, calls = counting(TOOLS[tool], Calls(all_forms), sample(rank, 0))
        assert calls == 0 or tool == "make_fx", "capturing communicated"
        captured(sample(rank, 0))
        for replaying in (0, 1):
            x = sample(rank, 1 + replaying)
            expected = counting(late, x)
            found = counting(captured if rank == replaying else late, x)
            if rank == replaying:
                pair = expected, found
        return pair

    try:
        return run_job(body, 2, backend)
    except AssertionError as error:  # It is cached too, so that the job runs once.
        return error


def results_of(backend, tool):
    if isinstance(results := outcome(backend, tool), AssertionError):
        raise results
    return results


@pytest.mark.parametrize(
    ("backend", "tool", "form"),
    [(backend, tool, form) for backend, tool in JOBS for form in names_on(backend)],
)
def test_a_captured_form_gives_eagers_result(backend, tool, form):
    exact = {} if tool == "inductor" else {"rtol": 0, "atol": 0}  # Its own arithmetic rounds differently.
    for (expected, _), (found, _) in results_of(backend, tool):
        torch.testing.assert_close(found[form], expected[form], **exact)


@pytest.mark.parametrize("tool", TOOLS)
def test_a_captured_program_makes_as_many_calls_as_eager(tool):
    for (_, expected), (_, found) in results_of("myext", tool):
        assert found == expected > 0
