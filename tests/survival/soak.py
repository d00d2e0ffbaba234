"""Runs the first loop of docs/survival.md on two pretend hosts, while ranks are killed, raise and stop.

python -m tests.survival.soak --jobs 200

Every undisturbed rank must finish, and all that finish must have the same weights, optimizer and steps.
"""

import argparse
import collections
import ctypes
import gc
import json
import os
import random
import re
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torch_ext
from tests.engines import ENGINES
from tests.integration.launch import run_as_torchrun
from tests.ranks import RankExit
from tests.survival.tools import interrupt

LOOP = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/survival.md").read_text(), re.S)[
    1
]
STEPS = int(re.search(r"while step < (\d+)", LOOP)[1])
PLACEMENTS = ("aabb", "abab", "abbb", "aabbb")
# Where a fault may begin, and about how many seconds that call takes.
POINTS = {
    "catch_up": (torch_ext, "catch_up", 0.01),
    "DDP": (DistributedDataParallel, "__init__", 0.01),
    "forward": (DistributedDataParallel, "forward", 0.002),
    "backward": (torch.Tensor, "backward", 0.004),
    "step": (torch.optim.Adam, "step", 0.001),
    "barrier": (dist, "barrier", 0.002),
    "shrink": (torch_ext, "shrink", 0.3),
}


@dataclass(frozen=True)
class Fault:
    kind: str
    point: str
    call: int
    delay: float
    """From the start of that call until a kill or a stop."""
    pause: float
    """How many timeouts a stop lasts. After one the others give up, and after two they drop the rank."""


def draw_faults(draw, ranks):
    """By rank. A second fault mostly comes during the recovery from the first."""
    faults = {}
    for victim in draw.sample(range(ranks), draw.choice([1, 2, 2])):
        recovering = faults and draw.random() < 0.7
        point = draw.choice(
            ["shrink", "catch_up", "DDP"] if recovering else [*POINTS][:-1] + ["backward"] * 4
        )
        if point in ("forward", "backward", "step"):
            call = draw.choice([1, 2, STEPS, STEPS, draw.randint(1, STEPS), draw.randint(1, STEPS)])
        else:
            call = 2 if recovering and point != "shrink" else 1
        kind = draw.choice(["kill", "raise", "stop"])
        faults[victim] = Fault(kind, point, call, draw.uniform(0, POINTS[point][2]), draw.uniform(0.3, 2.7))
    return faults


def signal_self(number, seconds):
    """The kernel sends it, whatever the process is doing then, and also to one that is stopped."""
    libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
    event = (ctypes.c_int * 16)(0, 0, number)
    times = (ctypes.c_long * 4)(0, 0, *divmod(int(seconds * 1e9) + 1, 10**9))
    assert libc.timer_create(1, event, ctypes.byref(timer)) == libc.timer_settime(timer, 0, times, None) == 0


def run_job(seed, engine, timeout):
    """Returns what became of each rank with a fault."""
    draw = random.Random(seed)
    placement = draw.choice(PLACEMENTS)
    faults = draw_faults(draw, len(placement))

    def strike(rank, fault):
        (folder / f"struck-{rank}").touch()
        if fault.kind == "raise":
            raise torch.OutOfMemoryError("out of memory")
        if fault.kind == "stop":
            signal_self(signal.SIGCONT, fault.delay + fault.pause * timeout)
        signal_self(signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP, fault.delay)

    def body(rank):
        gc.freeze()  # Or each shrink would walk all of torch.
        torch.manual_seed(rank)
        fault, names, join = faults.get(rank), {}, dist.init_process_group

        def join_with_short_timeout(backend):
            dist.init_process_group = join
            join(backend, timeout=timedelta(seconds=60))
            torch.optim.Adam([torch.ones(1)]).step()  # Its first step imports much.
            dist.all_reduce(torch.ones(1))
            assert torch_ext.group_info().network.engine == engine
            dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
            if fault:
                interrupt(*POINTS[fault.point][:2], fault.call, lambda: strike(rank, fault))

        dist.init_process_group = join_with_short_timeout
        try:
            exec(LOOP, names)
        except torch.OutOfMemoryError:
            raise RankExit from None
        except dist.DistBackendError as error:
            if not (
                fault and fault.kind == "stop" and re.search("have dropped|have given up on", str(error))
            ):
                raise
            return dist.destroy_process_group()
        state = [names["module"].state_dict(), *names["optimizer"].state.values()]
        assert names["step"] == state[1]["step"] == STEPS
        (folder / f"draft-{rank}").write_text(json.dumps(state, default=torch.Tensor.tolist))
        os.rename(folder / f"draft-{rank}", folder / f"end-{rank}")

    def environment(rank):
        return {"MYEXT_HOST_ID": placement[rank], "MYEXT_NETWORK": engine}

    def outcome(rank):
        return "finished" if (folder / f"end-{rank}").exists() else "left"

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            casualties = [rank for rank, fault in faults.items() if fault.kind != "stop"]
            run_as_torchrun(
                body, len(placement), environment, casualties=casualties, timeout=60 + 10 * timeout
            )
            assert len({end.read_text() for end in folder.glob("end-*")}) == 1, "the survivors differ"
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {engine}, {placement}, {faults}: {error}") from None
        struck = [rank for rank in faults if (folder / f"struck-{rank}").exists()]
        return [f"{faults[rank].kind}, and {outcome(rank)}" for rank in struck]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=200, help="the engines take turns")
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    parser.add_argument("--timeout", type=float, default=8, help="the group's; a set-up must fit into it")
    parser.add_argument("--at-once", type=int, default=5, help="jobs mostly wait, so they can share cores")
    options = parser.parse_args()
    outcomes, right = collections.Counter(), 0
    with ThreadPoolExecutor(options.at_once) as pool:
        seeds = range(options.seed, options.seed + options.jobs)
        for job in [pool.submit(run_job, seed, ENGINES[seed % 2], options.timeout) for seed in seeds]:
            if error := job.exception():
                print(error, flush=True)
            else:
                outcomes.update(job.result())
                right += 1
    print(f"{right} of {options.jobs} jobs ended right. Faults: {dict(sorted(outcomes.items()))}")
    return int(right < options.jobs)


if __name__ == "__main__":
    sys.exit(main())
