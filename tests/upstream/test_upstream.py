import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

TORCH = tuple(map(int, torch.__version__.split(".")[:2]))

# The tests that may fail, each with words that its failure must have.
EXPLAINED = {"test_ddp_logging_data_cpu": "'custom' != 'myext'"}  # ProcessGroup.name() knows no plug-ins.
if TORCH < (2, 14):  # dist.monitored_barrier compares the backend's name with "gloo".
    for variant in ("gloo", "gloo_subgroup", "failure_order", "wait_all_ranks"):
        EXPLAINED[f"test_monitored_barrier_{variant}"] = "only implemented for GLOO"
else:  # These want gloo's message, which blames rank 0. Ours names the rank that is late.
    for variant in ("gloo", "failure_order"):
        EXPLAINED[f"test_monitored_barrier_{variant}"] = "successfully reached monitoredBarrier"

# Keeps a test from turning into a skip unnoticed. The suite differs between versions of torch.
FEWEST_PASSES = {(2, 13): 119, (2, 14): 121}
FEWEST_PASSES_ELSEWHERE = 115


def run_suite(report):
    """Returns each test's status and detail, by name."""
    command = [sys.executable, "-m", "tests.upstream", "--world-size=3", f"--report={report}"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True) as runner:
        try:
            runner.wait()
        except BaseException:  # A timeout or Ctrl-C must not leave ranks behind.
            os.killpg(runner.pid, signal.SIGKILL)
            raise
    assert report.exists(), f"the runner ended with status {runner.returncode}"
    return json.loads(report.read_text())


@pytest.mark.timeout(1800)
def test_torchs_own_suite_passes_except_for_the_explained_tests(tmp_path):
    verdicts = run_suite(tmp_path / "report.json")
    failures = {name: detail for name, (status, detail) in verdicts.items() if status == "failed"}
    surprises = [f"=== {name}: {detail}" for name, detail in failures.items() if name not in EXPLAINED]
    assert not surprises, "\n".join(surprises)
    for name, words in EXPLAINED.items():
        assert words in verdicts[name][1], f"{name} no longer fails for the reason given"
    passes = sum(status == "passed" for status, _ in verdicts.values())
    assert passes >= FEWEST_PASSES.get(TORCH, FEWEST_PASSES_ELSEWHERE)
