"""Helpers shared by the tracing tests."""

import io
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import torch_ext
from tests.ranks import run_ranks

# The variable runs the whole folder on another backend.
BACKEND = os.environ.get("TRACING_TEST_BACKEND", "myext")
on_both_backends = pytest.mark.parametrize("backend", sorted({BACKEND, "gloo"}))
ROOT = Path(__file__).parents[2]
DATA = Path(__file__).parent / "data"


def run_job(body, world_size, backend=BACKEND):
    def main(rank):
        warnings.filterwarnings("ignore", message=".*deprecated")
        if backend != "myext":
            torch_ext.enable_tracing()
        return body(rank)

    return run_ranks(main, world_size, backend=backend, group_timeout=20, timeout=100)


def run_python(*arguments):
    """Runs a new interpreter, and returns what it printed."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def sample(rank, seed, shape=(6, 4)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1000 * seed + rank))


def saved(traced):
    file = io.BytesIO()
    torch.jit.save(traced, file)
    return file.getvalue()


def loaded(data):
    return torch.jit.load(io.BytesIO(data))


def cause(error):
    """Our message, without the TorchScript traceback around it."""
    return next(line[line.index("myext: ") :] for line in str(error.value).splitlines() if "myext: " in line)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
