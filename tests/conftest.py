import gc

import pytest
import torch

from tests.jobs import Job

# These files start first, so that no worker is left alone with one at the end.
_LONGEST = (
    "test_core",
    "test_upstream",
    "test_bench",
    "test_install",
    "test_forms",
    "test_costs",
    "test_deaths",
    "test_real_link",
    "test_survive",
    "test_compile",
    "test_timeouts",
    "test_soak",
    "test_replay",
)
_standing_jobs = {}  # At most one, which ends with the last test in a row that uses it.


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the groups that have the most tests.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What this imports stays for good, so the garbage collector need not walk it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # triton reports what is left at exit as leaked.


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this hook too.
def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA or ROCm device"))
    # The tests of one placement run back to back, so that its job starts once.
    items.sort(key=lambda item: (not _job_of(item), _job_of(item) or item.path.stem not in _LONGEST))
    for item in items:
        # Under xdist, tests that share a job or a module's fixtures stay in one worker.
        item.add_marker(pytest.mark.xdist_group(_job_of(item) or item.path.stem))


def pytest_runtest_teardown(item, nextitem):
    if _job_of(item) in _standing_jobs and _job_of(nextitem) != _job_of(item):
        _standing_jobs.pop(_job_of(item)).close()


def _job_of(item):
    if "job" not in getattr(item, "fixturenames", ()):
        return ""
    return f"{item.callspec.params['placement'].name}-{item.callspec.params['engine']}"


@pytest.fixture
def job(placement, request):
    """The running job of the placement that `tests.placements.placed` gives the test."""
    name = _job_of(request.node)
    if name not in _standing_jobs:
        _standing_jobs[name] = Job(placement)
    return _standing_jobs[name]
