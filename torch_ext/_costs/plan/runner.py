"""The life of a rank's process, and what the server prepares for all of them."""

import contextlib
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
from torch.library import Library

from torch_ext._backend.build import loader
from torch_ext._costs.plan import checkpoints, data, files, hooks, launch, patching, reading, sequences
from torch_ext._costs.plan.arguments import Arguments
from torch_ext._costs.plan.gpu import autocast, device, kernels, runtime
from torch_ext._costs.plan.guesses import Guess, ValueNeeded
from torch_ext._costs.plan.link import Failure, Link, redirected_streams
from torch_ext._costs.plan.preload import preload
from torch_ext._costs.plan.processes import flush_output
from torch_ext._costs.plan.programs import Function, Program
from torch_ext._costs.plan.rank import Rank
from torch_ext._costs.plan.source_lines import line_of
from torch_ext._costs.plan.steps import Steps
from torch_ext._costs.pretend.fakes import Fakes
from torch_ext._costs.pretend.patches import restoring
from torch_ext._costs.pretend.snapshot import Snapshot


@dataclass(kw_only=True)
class Runner:
    program: Program
    world_size: int
    ranks_per_host: int
    warmup: int
    gpu_bytes: int
    scratch: str
    preloads: bool

    def __post_init__(self) -> None:
        self._random_state = random.getstate()  # A fork seeds it anew.
        self._redirected_streams = redirected_streams()
        loader.load()  # It checks the calls' arguments.
        with restoring(Snapshot()):
            pass  # It imports torch's parallel wrappers, which the caller then has for its next plan too.

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        runtime.hide_real_gpus()
        torch.set_num_threads(1)
        tempfile.tempdir = self.scratch
        self._library = Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That kernels are overridden.
            for module in (autocast, kernels, sequences):
                module.install(self._library)
        runtime.install(self.ranks_per_host, self.gpu_bytes, lambda: Rank.current.memory)  # type: ignore[union-attr]
        for part in (device, launch, hooks, reading, data, checkpoints):
            part.install()
        files.install(self.scratch)
        patching.wrap({(threading.Thread, "_bootstrap_inner"): _run_thread}, lambda: Rank.current)
        patching.reach_aliases()
        if self.preloads and not isinstance(self.program, Function):
            launch.set_variables(0, self.world_size, self.ranks_per_host)
            preload(self.program.file)
        self._fakes = Fakes()
        self._fakes.run(torch.ops.aten.ones.default, [[1]], {})  # Its first op fills torch's tables.
        with restoring(Snapshot()):
            yield
        files.remove_partial_checkpoints()

    def run_rank(self, number: int, connection: Connection) -> None:
        link = Link(connection, self._redirected_streams)
        # torch renews its pool of threads at the first use after a fork, and autograd's would race to do so.
        torch.set_num_threads(1)
        random.setstate(self._random_state)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        launch.set_variables(number, self.world_size, self.ranks_per_host)
        rank = Rank.current = Rank(number, self.world_size, link, self._fakes)
        try:
            with rank.world.entered(), _as_rank(rank):
                launch.take_over_default_group()
                steps = hooks.Current.steps = Steps(
                    rank, self.warmup, lambda outcome: _end(link, "finish", outcome)
                )
                self.program.run(steps)
        except BaseException as error:
            note = f"myext: raised on rank {number} of a plan for {self.world_size} ranks"
            _end(link, "fail", Failure(_refusal_behind(error, rank.tensors.refusal) or error, note))


@contextlib.contextmanager
def _as_rank(rank: Rank) -> Iterator[None]:
    autocast.enter_thread()
    torch._C._set_only_lift_cpu_tensors(True)  # Or else torch.tensor would reach a GPU.
    with torch.autograd.set_multithreading_enabled(False), rank, Arguments(rank.tensors):
        yield


def _run_thread(rank: Rank, original: Callable, thread: threading.Thread) -> None:
    with _as_rank(rank):
        original(thread)


def _end(link: Link, kind: str, subject: Any) -> NoReturn:
    """No `finally` of the program runs: it might save, or go on to evaluate."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch raises when a loader's worker dies.
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()
    files.flush()
    flush_output()
    with contextlib.suppress(OSError):  # Another rank's error may have ended the job.
        link.tell(kind, subject)
    os._exit(0)


def _refusal_behind(error: BaseException | None, last: ValueNeeded | None) -> ValueNeeded | None:
    """Pipeline stages wrap errors, and torch's argument parser puts its own in their place."""
    while error is not None and not isinstance(error, ValueNeeded):
        line = line_of(reversed(list(traceback.walk_tb(error.__traceback__))))
        if last and last.line.startswith(line):
            return last
        if isinstance(error, TypeError) and Guess.__name__ in str(error):
            return ValueNeeded(line, "it passes on the result of item() or tolist()")
        error = error.__cause__
    return error
