"""A pytest plug-in that runs each test whose ranks span hosts once on each network engine.

Those are the tests with such a `placement`, and those marked `between_hosts`. The second engine is `slow`.
"""

import pytest

ENGINES = ("ucx", "gloo")


def _spans_hosts(placement):
    return len(set(getattr(placement, "hosts", placement))) > 1 and not getattr(placement, "route", None)


def pytest_generate_tests(metafunc):
    if "placement" in metafunc.fixturenames or metafunc.definition.get_closest_marker("between_hosts"):
        metafunc.parametrize(
            "engine", [ENGINES[0], pytest.param(ENGINES[1], marks=pytest.mark.slow)], indirect=True
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def is_repeat(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("engine") == ENGINES[1] and not _spans_hosts(params.get("placement", "ab"))

    items[:] = [item for item in items if not is_repeat(item)]


@pytest.fixture(autouse=True)
def engine(request, monkeypatch):
    name = getattr(request, "param", None)
    if name:
        monkeypatch.setenv("MYEXT_NETWORK", name)
    return name
