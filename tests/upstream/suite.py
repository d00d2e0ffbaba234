"""Loads the distributed tests that ship in the torch wheel, and points them at any backend.

The suite decides most skips at import time, from $BACKEND. So it is imported once as gloo and once as mpi,
which unlocks the CPU all_to_all tests, and each test is taken from the first import that does not skip it.
"""

import importlib.util
import os
import sys
import time
import unittest
from dataclasses import dataclass
from types import ModuleType

SUITE = "torch.testing._internal.distributed.distributed_test"
PERSONAS = ("gloo", "mpi")
COPY_PREFIX = "upstream_as_"


@dataclass(frozen=True)
class Case:
    name: str
    suite: ModuleType
    skip_reason: str | None


class PosingName(str):
    """The backend's name. In the suite's `BACKEND == "gloo"`, and only there, it also equals the persona."""

    persona: str
    __hash__ = str.__hash__

    def __eq__(self, other):
        asked_by_suite = sys._getframe(1).f_globals.get("__name__", "").startswith(COPY_PREFIX)
        return str.__eq__(self, other) is True or (asked_by_suite and other == self.persona)


class QuickPolling:
    """Stands in for `time` in the suite, so that its file barrier polls every 5 ms and not every 100."""

    def __getattr__(self, name):
        return getattr(time, name)

    def sleep(self, seconds):
        time.sleep(0.005 if sys._getframe(1).f_code.co_name == "sync" else seconds)


def load_cases(backend, world_size):
    """Returns the suite's tests by name. It changes this process for good."""
    os.environ.update(WORLD_SIZE=str(world_size), INIT_METHOD="file://set-for-each-test")
    from torch.testing._internal import common_distributed

    # Upstream skips the tests on subgroup [1, 2] below 8 ranks, but 3 are enough.
    common_distributed.skip_if_small_worldsize = unittest.skipIf(world_size < 3, "needs 3 ranks")
    cases = {}
    for persona in PERSONAS:
        for case in cases_of(import_as(persona, backend)):
            if case.name not in cases or (cases[case.name].skip_reason and not case.skip_reason):
                cases[case.name] = case
    os.environ["BACKEND"] = backend
    for backends in common_distributed.DistTestCases.backend_feature.values():
        backends.add(backend)
    return dict(sorted(cases.items()))


def import_as(persona, backend):
    os.environ["BACKEND"] = persona
    spec = importlib.util.spec_from_file_location(
        COPY_PREFIX + persona, importlib.util.find_spec(SUITE).origin
    )
    suite = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(suite)
    suite.BACKEND = PosingName(backend)
    suite.BACKEND.persona = persona
    suite.time = QuickPolling()
    # These make the tests require profiler events such as "myext:all_reduce".
    suite.PROFILING_SUPPORTED_BACKENDS.append(backend)
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
    return suite


def cases_of(suite):
    tests = suite.DistributedTest._DistTestBase
    for name in dir(tests):
        if name.startswith("test"):
            test = getattr(tests, name)
            is_skipped = getattr(test, "__unittest_skip__", False)
            reason = getattr(test, "__unittest_skip_why__", "") or "skipped"
            yield Case(name, suite, reason if is_skipped else None)
