"""Runs the CPU tests of torch's own distributed suite against a backend: `python -m tests.upstream`."""

import argparse
import json
import os
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

# Ranks are forks of this process, so it must have no thread pool and no GPU context.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", PYTORCH_PRINT_REPRO_ON_FAILURE="0")

import torch._dynamo  # noqa: F401  Optimizers import it: pay once, not in every rank.

import torch_ext._backend.creator
from tests.upstream.job import FORK, run_case
from tests.upstream.suite import load_cases
from torch_ext._backend.build import loader

cases = {}  # Workers inherit these, which cannot be pickled.


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.upstream", description=__doc__)
    parser.add_argument("--backend", default="myext")
    parser.add_argument("--world-size", type=int, default=3)
    parser.add_argument("-k", dest="pattern", default="", help="a regular expression on the tests' names")
    parser.add_argument("-j", "--jobs", type=int, default=2, help="tests to run at once")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each test")
    parser.add_argument("--report", type=Path, help="write each verdict here, with failing ranks' output")
    return parser.parse_args()


def run_named(arguments, name):
    return run_case(cases[name], arguments.backend, arguments.world_size, arguments.timeout)


def main():
    arguments = parse_arguments()
    warnings.simplefilter("ignore")
    torch_ext.register()
    loader.load()  # A compile must not count against a test's timeout.
    cases.update(load_cases(arguments.backend, arguments.world_size))
    names = [name for name in cases if re.search(arguments.pattern, name)]
    verdicts = {}
    with ProcessPoolExecutor(arguments.jobs, FORK) as pool:
        for name, verdict in zip(names, pool.map(partial(run_named, arguments), names), strict=True):
            verdicts[name] = verdict
            print(f"{verdict.status:7} {name}", *verdict.detail.splitlines()[:1], flush=True)
    if arguments.report:
        arguments.report.write_text(json.dumps(verdicts))
    counts = Counter(verdict.status for verdict in verdicts.values())
    print(", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped")))
    return 1 if counts["failed"] or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
