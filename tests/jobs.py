"""Jobs at a placement: a fresh one for a single test, or a standing one that many tests share."""

import contextlib
import functools
import multiprocessing.connection
import os
import signal
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cloudpickle
import torch
import torch.distributed as dist

import torch_ext
from tests import stand_in
from tests.placements import Placement
from tests.ranks import _collect, init_group, run_ranks

_DEADLINE = 120
_FOR_GOOD = 24 * 3600


@dataclass(frozen=True)
class Member:
    """A job as one of its ranks sees it."""

    placement: Placement
    rank: int
    device: torch.device

    @property
    def size(self):
        return self.placement.size

    @property
    def next(self):
        return (self.rank + 1) % self.size

    @property
    def previous(self):
        return (self.rank - 1) % self.size

    def full(self, value, count=4):
        return torch.full((count,), float(value), device=self.device)

    def init(self, **options):
        init_group(self.rank, self.size, **{"timeout": 60 if self.placement.cuda else 30, **options})

    def check_group(self, group=None):
        """Asserts that an all_reduce works, and counts exactly the group's members."""
        tensor = self.full(2**self.rank)
        dist.all_reduce(tensor, group=group)
        members = dist.get_process_group_ranks(group or dist.group.WORLD)
        assert tensor.tolist() == [sum(2**rank for rank in members)] * 4


@contextlib.contextmanager
def new_group(**options):
    """A group of all ranks, which a test may use up or break without harm to its job."""
    group = dist.new_group(**options)
    yield group
    dist.destroy_process_group(group)


def run_fresh(placement, body, **options):
    """Calls `body(member)` on new processes that have no group yet."""

    if placement.gpus:
        stand_in.ensure_built()

    def main(rank):
        warnings.filterwarnings("ignore", message=".*deprecated")
        return body(Member(placement, rank, placement.prepare(rank)))

    return run_ranks(main, placement.size, backend=None, env=placement.environment, **options)


def _serve(pipes, member):
    pipe = pipes[member.rank].open()
    try:
        while task := pipe.recv_bytes():
            pipe.send_bytes(cloudpickle.dumps((True, cloudpickle.loads(task)(member))))
    except BaseException:
        pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))
        signal.pause()


class _Passed:
    """Carries a pipe's end through cloudpickle, as multiprocessing passes it."""

    def __init__(self, end):
        self._reduced = multiprocessing.connection.reduce_connection(end)

    def open(self):
        rebuild, arguments = self._reduced
        return rebuild(*arguments)


def _report_end(ends, ended):
    """Answers for ranks that have crashed."""
    for end in ends:
        with end, contextlib.suppress(BrokenPipeError):
            end.send_bytes(cloudpickle.dumps((False, f"the job has ended: {ended.exception()}")))


def _join(member):
    member.init()
    member.check_group()
    info = torch_ext.group_info()
    assert info.gpu_route == member.placement.route
    assert len(info.hosts) == len(set(member.placement.hosts))
    assert len(info.hosts) == 1 or os.environ.get("MYEXT_NETWORK") in (None, info.network.engine)


class Job:
    """Ranks that stay up between calls of `run`. After a failure they are replaced."""

    def __init__(self, placement):
        self.placement = placement
        self._pipes, self._pids = [], []

    def run(self, task):
        """Calls `task(member)` on each rank, and returns the results in rank order."""
        try:
            if not self._pipes:
                self._start()
            for pipe in self._pipes:
                pipe.send_bytes(cloudpickle.dumps(task))
            return _collect(self._pipes, (), time.monotonic() + _DEADLINE)
        except BaseException:
            self._kill()
            raise

    def close(self):
        """Raises unless the ranks shut down cleanly."""
        pipes, self._pipes = self._pipes, []
        for pipe in pipes:
            pipe.send_bytes(b"")
        if pipes:
            self._ended.result(_DEADLINE)

    def _start(self):
        self._pids = []
        self._pipes, ends = zip(*(multiprocessing.Pipe() for _ in self.placement.hosts), strict=True)
        serve = functools.partial(_serve, [_Passed(end) for end in ends])
        launcher = ThreadPoolExecutor(1)
        self._ended = launcher.submit(run_fresh, self.placement, serve, timeout=_FOR_GOOD)
        self._ended.add_done_callback(functools.partial(_report_end, ends))
        launcher.shutdown(wait=False)
        self._pids = self.run(lambda member: os.getpid())
        self.run(_join)

    def _kill(self):
        self._pipes = []
        # The launcher ends all ranks when it loses one.
        if self._pids and not self._ended.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pids[0], signal.SIGKILL)
            self._ended.exception(_DEADLINE)


def on_every_rank(test):
    """Runs a test's body on each rank of the standing job, where `job` is that rank's `Member`."""

    @functools.wraps(test)
    def run(job, **arguments):
        job.run(lambda member: test(member, **arguments))

    return run
