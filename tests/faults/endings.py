"""A program whose ranks reach the end of the interpreter in awkward states.

Usage: python endings.py FOLDER PLACEMENT ENDING...

Prints how each ending went, as JSON. Ranks are forked so that torch is imported once, but unlike the
processes of multiprocessing they go through all of Python's finalisation.
"""

import atexit
import contextlib
import gc
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from torch_ext._backend import creator  # noqa: F401 - once, rather than in every rank
from torch_ext._backend.network import ucx

ENDINGS = {}
kept = []
last_words = []


def ending(function):
    ENDINGS[function.__name__] = function
    return function


def say(*words):
    print(*words, flush=True)


def outlive_rank_0(rank):
    """Rank 1 joins none of rank 0's work, and stays until its group has failed."""
    if rank == 1:
        try:
            dist.recv(torch.ones(1), 0, tag=99)
        except dist.DistBackendError:
            sys.exit()


@ending
def with_destroy(rank):
    dist.barrier(async_op=True).wait()
    dist.destroy_process_group()


@ending
def without_destroy(rank):
    kept.append(dist.all_reduce(torch.ones(4), group=dist.new_group(), async_op=True))
    kept[0].wait()


@ending
def with_work_that_the_peer_joins_later(rank):
    total = torch.ones(1 << 20)
    time.sleep(0.3 * rank)
    dist.all_reduce(total, async_op=rank == 0)
    (dist.recv if rank else dist.isend)(torch.ones(1 << 20), 1 - rank)
    if rank == 1:
        say(total.unique().item())


@ending
def with_work_that_nobody_joins(rank):
    outlive_rank_0(rank)
    kept.append(dist.barrier(async_op=True).get_future().then(lambda _: say("called back")))
    kept.append(dist.isend(torch.ones(1 << 20), 1))
    kept.append(dist.irecv(torch.ones(1), 1))


@ending
def with_a_slow_callback_pending(rank):
    time.sleep(0.3 * rank)
    future = dist.barrier(async_op=True).get_future()
    if rank == 0:
        future.then(lambda _: (time.sleep(0.3), say("called back")))


@ending
def with_daemon_threads_blocked(rank):
    def block(call):
        try:
            call()
        except dist.DistBackendError:
            time.sleep(60)

    outlive_rank_0(rank)
    for call in [dist.barrier, lambda: dist.recv(torch.ones(1), 1)]:
        threading.Thread(target=block, args=[call], daemon=True).start()
    time.sleep(0.2)


@ending
def with_a_daemon_thread_that_keeps_communicating(rank):
    def heartbeat():
        with contextlib.suppress(dist.DistBackendError):
            while True:
                dist.barrier()
                time.sleep(0.01)

    threading.Thread(target=heartbeat, daemon=True).start()
    time.sleep(0.2)


@ending
def with_an_uncaught_error(rank):
    dist.all_reduce(torch.ones(rank + 1), async_op=True).wait()


@ending
def with_a_forked_child_that_exits_first(rank):
    dist.barrier(async_op=True).wait()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        sys.exit()
    status = os.waitpid(child, 0)[1]
    dist.barrier()
    sys.exit(status != 0)


@ending
def with_collectives_in_an_exit_handler(rank):
    def finish():
        total = torch.ones(1)
        dist.all_reduce(total, async_op=True).wait()
        dist.destroy_process_group()
        if rank == 0:
            say(total.item())

    last_words.append(finish)


def run_rank(name, rank, host, folder):
    for stream, suffix in [(1, "out"), (2, "err")]:
        os.dup2(os.open(folder / f"{name}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    signal.alarm(60)  # A hang shows as this signal.
    os.environ.update(MYEXT_HOST_ID=host, GLOO_SOCKET_IFNAME="lo")
    atexit.register(lambda: [call() for call in last_words])  # Runs after myext's own handler.
    dist.init_process_group("myext", init_method=f"file://{folder}/{name}", rank=rank, world_size=2)
    ENDINGS[name](rank)
    sys.exit()


def main(folder, placement, *names):
    folder = Path(folder)
    if os.environ.get("MYEXT_NETWORK") == "ucx":
        ucx.find_library()
    gc.freeze()  # Or each rank's last collection copies all of torch's objects.
    ranks = {
        name: [os.fork() or run_rank(name, rank, host, folder) for rank, host in enumerate(placement)]
        for name in names
    }
    results = {
        name: {
            "codes": [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids],
            **{suffix: (folder / f"{name}.{suffix}").read_text() for suffix in ["out", "err"]},
        }
        for name, pids in ranks.items()
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
