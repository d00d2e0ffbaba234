import pytest
import torch

from tests.jobs import Job


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA or ROCm device"))
    # The tests of one placement run back to back, so that its job starts once.
    items.sort(key=lambda item: item.callspec.params["placement"].name if _uses_job(item) else "")


def _uses_job(item):
    return "_standing_jobs" in getattr(item, "fixturenames", ())


@pytest.fixture(scope="session")
def _standing_jobs():
    jobs = []
    yield jobs
    if jobs:
        jobs.pop().close()


@pytest.fixture
def job(placement, _standing_jobs):
    """The running job of the placement that `tests.placements.placed` gives the test."""
    if _standing_jobs and _standing_jobs[0].placement != placement:
        _standing_jobs.pop().close()
    if not _standing_jobs:
        _standing_jobs.append(Job(placement))
    return _standing_jobs[0]
