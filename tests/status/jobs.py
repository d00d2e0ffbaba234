"""Jobs with an observer beside them, which looks at no other job."""

import json
import os
import re
import subprocess
import sys
import time

import torch.distributed as dist

from tests.faults.jobs import await_marks, mark
from tests.ranks import init_group, job_folder, run_placed
from tests.sources import ROOT
from torch_ext._cli.status.examine import examine
from torch_ext._cli.status.finder import Finder


def run_observed(placement, body, observe, **options):
    """Runs `body(rank)` in a job and `observe(pids)` outside it. Returns the ranks' results, then its own."""

    def main(rank):
        if rank < len(placement):
            init_group(rank, len(placement), timeout=600)
            dist.barrier()
            announce(rank)
            return body(rank)
        seen = observe(pids_of(range(len(placement))))
        mark("seen")
        return seen

    return run_placed(main, [*placement, "observer"], backend=None, timeout=90, **options)


def announce(name):
    (job_folder() / f"pid-{name}").write_text(str(os.getpid()))
    mark(f"pid-{name}")


def pids_of(names):
    await_marks(*(f"pid-{name}" for name in names))
    return [int((job_folder() / f"pid-{name}").read_text()) for name in names]


def in_the_loader():
    """Keeps a rank out of all calls until the observer has finished."""
    while not (job_folder() / "mark-seen").exists():
        time.sleep(0.02)


def run_status(*words, **options):
    command = [sys.executable, "-m", "torch_ext", "status", *map(str, words)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60, **options)


def status_json(*words):
    shown = run_status("--json", *words)
    assert shown.returncode == 0, shown.stderr
    return json.loads(shown.stdout)


def look(pids, until):
    """The one job of these processes, once `until(job)` holds. Pretend hosts of other pids stay remote."""
    held = False  # A look takes time, so the first one that ends well may still have seen the ranks arrive.
    for _ in range(20):
        with Finder() as finder:
            (job,) = examine(finder.jobs_among(pids))
        if held and until(job):
            return job
        held = until(job)
    raise AssertionError(job)


def waiting(*ranks):
    """A condition for `look`: exactly these ranks are blocked."""
    return lambda job: tuple(rank.rank for rank in job.ranks if rank.blocking_waits) == ranks


def steady(text):
    """Without what differs between runs: times, pids, process states and stacks."""
    text = re.sub(r"for [\d.]+ s", "for N s", text)
    text = re.sub(
        r", (running|sleeping|waiting for I/O)\)", ")", re.sub(r"(pids?) \d+([-, ]+\d+)*", r"\1 N", text)
    )
    return re.sub(r"\n +(File .*|another thread:|in the calls so far.*)", "", text)


def functions_of(rank):
    return [frame.function for stack in rank.stacks[:1] for frame in stack]
