import re
import subprocess
import sys

import pytest
import torch

from examples import contrastive_digits as demo
from tests.ranks import run_ranks


@pytest.mark.slow
def test_the_demo_learns_compares_with_gloo_and_prints_its_analysis():
    command = [sys.executable, demo.__file__]
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    summary = dict(re.findall(r"^(gloo|myext) +([\d.]+)% +[\d.]+ ms$", result.stdout, re.MULTILINE))
    assert list(summary) == ["gloo", "myext"]
    assert float(summary["myext"]) > 90
    _, analysis = result.stdout.split("The weights match gloo's within rounding.")
    assert "image_tower" in analysis
    assert "all_gather" in analysis


@pytest.mark.slow
def test_two_ranks_reach_the_weights_of_gloo_and_of_one_process():
    def weights(ranks, backend):
        return run_ranks(lambda rank: demo.train(epochs=1)["weights"], ranks, backend=backend)

    first, second = weights(2, "myext")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, weights(2, "gloo")[0])
    torch.testing.assert_close(first, weights(1, "gloo")[0])


def test_the_demo_fails_when_the_weights_differ():
    gloo, myext = (
        {"weights": {"w": torch.tensor(value)}, "accuracy": 1, "step": 1} for value in (1.0, 1.001)
    )
    with pytest.raises(SystemExit, match="The weights differ"):
        demo.compare(gloo, myext)
