"""Runs one upstream test on ranks forked from this process, which has imported the suite already."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import time
import traceback
import unittest
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from torch_ext._backend.settings import replaced_backends

FORK = multiprocessing.get_context("fork")


class Verdict(NamedTuple):
    status: str  # "passed", "failed" or "skipped"
    detail: str = ""


def run_case(case, backend, world_size, timeout):
    """Returns the verdict of the first rank that does not pass. A failure's has all ranks' output."""
    if case.skip_reason:
        return Verdict("skipped", case.skip_reason)
    with tempfile.TemporaryDirectory() as name:
        folder, ranks = Path(name), {}
        (folder / "barrier").mkdir()
        (folder / "test_dir").mkdir()
        try:
            for rank in range(world_size):
                pipe, child_end = FORK.Pipe(duplex=False)
                process = FORK.Process(target=rank_main, args=(case, backend, rank, folder, child_end))
                process.start()
                child_end.close()
                ranks[pipe] = process
            verdict = await_verdict(ranks, time.monotonic() + timeout)
        finally:
            for process in ranks.values():
                process.kill()
                process.join()
        if verdict.status != "failed":
            return verdict
        logs = (f"--- rank {log.stem}\n{log.read_text(errors='replace')}" for log in folder.glob("*.log"))
        return Verdict("failed", "\n".join([verdict.detail, *sorted(logs)]))


def await_verdict(ranks, deadline):
    waiting = list(ranks)
    while waiting:
        ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            for pipe in waiting:
                os.kill(ranks[pipe].pid, signal.SIGUSR1)  # Puts its stacks in the log.
                ranks[pipe].join(0.3)
            return Verdict("failed", "still running at the deadline")
        for pipe in ready:
            waiting.remove(pipe)
            try:
                verdict = pipe.recv()
            except EOFError:
                ranks[pipe].join(5)
                return Verdict("failed", f"a rank ended with status {ranks[pipe].exitcode}")
            if verdict.status != "passed":
                return verdict
    return Verdict("passed")


def rank_main(case, backend, rank, folder, pipe):
    from torch.testing._internal.common_distributed import TEST_SKIPS

    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    try:
        run_test(case, backend, rank, folder)
        pipe.send(Verdict("passed"))
    except unittest.SkipTest as skip:
        pipe.send(Verdict("skipped", str(skip)))
    except SystemExit as stop:
        reason = next((skip.message for skip in TEST_SKIPS.values() if skip.exit_code == stop.code), None)
        pipe.send(Verdict("skipped", reason) if reason else Verdict("failed", f"exit({stop.code})"))
    except Exception as error:
        traceback.print_exc()
        pipe.send(Verdict("failed", f"{type(error).__name__}: {' '.join(str(error).split())}"))
    # Wait to be killed: a rank that left now could fail its peers, and hide the first cause.
    multiprocessing.parent_process().join()


def run_test(case, backend, rank, folder):
    """Does what the suite's own `TestDistBackend._run` does."""
    from torch.testing._internal.common_utils import set_rng_seed

    suite = case.suite
    suite.INIT_METHOD = f"file://{folder}/second_store"
    os.environ.update(TEMP_DIR=str(folder), INIT_METHOD=suite.INIT_METHOD)
    test = type("Upstream", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})(case.name)
    test.rank, test.file_name = rank, f"{folder}/store"
    dist.init_process_group(
        backend,
        init_method=test.init_method,
        rank=rank,
        world_size=int(test.world_size),
        timeout=timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(case.name, suite.default_pg_timeout)),
    )
    serving = {dist.group.WORLD._get_backend(device).name() for device in dist.group.WORLD._device_types}
    expected = "myext" if backend in replaced_backends() else backend
    assert serving == {expected}, f"the default group is served by {serving}"
    test._barrier()
    set_rng_seed()
    getattr(test, case.name)()
    test._barrier()
    if dist.is_initialized():
        dist.destroy_process_group()
