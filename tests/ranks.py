"""Runs a function on several real processes, each a rank of one job."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

# Ranks fork from a server that has done the imports but run nothing: quick, and safe for OpenMP and CUDA.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])
_store_url = None


class RankExit(SystemExit):
    """Raised in a casualty, ends its process normally and without destroying its groups."""


def job_folder():
    """In a rank: a folder that the job's ranks share, and that is removed when the job ends."""
    return Path(_store_url.removeprefix("file://")).parent


def init_group(rank, world_size, backend="myext", timeout=60, **options):
    """Joins this job's default group; for a body run with `backend=None`, or after a destroy."""
    dist.init_process_group(
        backend,
        init_method=_store_url,
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=timeout),
        **options,
    )


def _rank_main(pickled_body, rank, world_size, backend, group_timeout, environment, folder, pipe):
    global _store_url
    _store_url = f"file://{folder}/store"
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    try:
        body = cloudpickle.loads(pickled_body)
        if backend:
            init_group(rank, world_size, backend, group_timeout)
        pipe.send_bytes(cloudpickle.dumps((True, body(rank))))
    except RankExit:
        raise
    except BaseException:
        pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))
    pipe.recv_bytes()  # Outlive the peers' bodies, so that one rank's exit never unblocks another.
    if dist.is_initialized():
        dist.destroy_process_group()


def _collect(pipes, casualties, deadline):
    results = {}
    waiting = {pipe: rank for rank, pipe in enumerate(pipes) if rank not in casualties}
    while waiting:
        ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
        assert ready, f"ranks {sorted(waiting.values())} were still running at the deadline"
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                succeeded, results[rank] = cloudpickle.loads(pipe.recv_bytes())
            except EOFError:
                raise AssertionError(f"rank {rank} died without a result") from None
            assert succeeded, f"rank {rank} failed:\n{results[rank]}"
    return [results.get(rank) for rank in range(len(pipes))]


def run_ranks(
    body, world_size, *, backend="myext", env=None, casualties=(), group_timeout=60, timeout=120, cold=False
):
    """Calls `body(rank)` on each rank and returns the results in rank order.

    `body` may be a closure. `backend=None` leaves the group to the body. `env` is a dict, or a function from
    the rank to one. `casualties` are ranks that the test kills or stops: their result is None.
    `cold` ranks are new interpreters, which take seconds to start but have loaded neither our module nor UCX.
    """
    context = multiprocessing.get_context("spawn") if cold else _CONTEXT
    deadline = time.monotonic() + timeout
    pickled_body = cloudpickle.dumps(body)
    processes, pipes = [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world_size):
                extra = env(rank) if callable(env) else env or {}
                usual = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_DUMP_TEMP_FILE": f"{folder}/flight-record-"}
                environment = {**os.environ, **usual, **extra}
                pipe, child_end = context.Pipe()
                job = (pickled_body, rank, world_size, backend, group_timeout, environment, folder, child_end)
                processes.append(context.Process(target=_rank_main, args=job))
                processes[-1].start()
                child_end.close()
                pipes.append(pipe)
            results = _collect(pipes, casualties, deadline)
            survivors = [rank for rank in range(world_size) if rank not in casualties]
            for rank in survivors:
                pipes[rank].send_bytes(b"done")
            for rank in survivors:
                processes[rank].join(max(0, deadline - time.monotonic()))
                assert processes[rank].exitcode == 0, f"rank {rank} ended with {processes[rank].exitcode}"
            return results
        finally:
            for process in processes:
                process.kill()
                process.join()


def run_placed(body, placement, *, env=None, group_timeout=600, timeout=40, **options):
    """`run_ranks` on pretend hosts: in "aab", ranks 0 and 1 are on host a, and rank 2 is on host b.

    The group's timeout lies beyond the job's, so that a fault which only the timeout reveals fails the test.
    """

    def environment(rank):
        return {"MYEXT_HOST_ID": placement[rank], **(env(rank) if callable(env) else env or {})}

    return run_ranks(
        body, len(placement), env=environment, group_timeout=group_timeout, timeout=timeout, **options
    )
