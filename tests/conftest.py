import pytest
import torch

from tests.jobs import Job


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA or ROCm device"))
    # The tests of one placement run back to back, so that its job starts once.
    items.sort(key=lambda item: _job_of(item.callspec.params) if _uses_job(item) else ())


def _job_of(params):
    return params["placement"].name, params["engine"]


def _uses_job(item):
    return "_standing_jobs" in getattr(item, "fixturenames", ())


@pytest.fixture(scope="session")
def _standing_jobs():
    jobs = {}
    yield jobs
    if jobs:
        jobs.popitem()[1].close()


@pytest.fixture
def job(placement, engine, _standing_jobs):
    """The running job of the placement that `tests.placements.placed` gives the test."""
    if (placement, engine) not in _standing_jobs:
        if _standing_jobs:
            _standing_jobs.popitem()[1].close()
        _standing_jobs[placement, engine] = Job(placement)
    return _standing_jobs[placement, engine]
