"""The end of the interpreter neither hangs nor crashes, whatever the group is doing."""

import json
import os
import subprocess
import sys

import pytest

from tests.faults import endings

PRINTED = {
    "with_destroy": "",
    "without_destroy": "",
    "with_work_that_the_peer_joins_later": "2.0\n",
    "with_work_that_nobody_joins": "called back\n",
    "with_a_slow_callback_pending": "called back\n",
    "with_daemon_threads_blocked": "",
    "with_a_daemon_thread_that_keeps_communicating": "",
    "with_a_forked_child_that_exits_first": "",
    "with_collectives_in_an_exit_handler": "2.0\n",
}
JOBS = [("aa", "auto"), ("ab", "ucx"), pytest.param(("ab", "gloo"), marks=pytest.mark.slow)]


@pytest.fixture(scope="module", params=JOBS, ids="-".join)
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("endings")
    placement, engine = request.param
    command = [sys.executable, endings.__file__, folder, placement, *endings.ENDINGS]
    env = {**os.environ, "MYEXT_NETWORK": engine}
    return json.loads(
        subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=150).stdout
    )


@pytest.mark.parametrize("ending", PRINTED)
def test_exit_is_clean(outcomes, ending):
    outcome = outcomes[ending]
    assert (outcome["codes"], outcome["out"]) == ([0, 0], PRINTED[ending]), outcome["err"]
    assert "Traceback" not in outcome["err"]


def test_an_uncaught_error_ends_each_rank_with_a_traceback_and_no_abort(outcomes):
    outcome = outcomes["with_an_uncaught_error"]
    assert outcome["codes"] == [1, 1], outcome["err"]
    assert outcome["err"].count("myext: the ranks disagree") == 2
