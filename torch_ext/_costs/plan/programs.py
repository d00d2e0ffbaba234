"""What a pretend rank runs: a script, or a function that returns a step."""

import importlib.machinery
import inspect
import random
import runpy
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torch_ext._costs.plan.steps import Steps

Setup = Callable[[], Callable[[], Any]]


class NoSuchFunction(LookupError):
    pass


@dataclass(frozen=True)
class Function:
    setup: Setup

    def run(self, steps: Steps) -> None:
        step = self.setup()
        if not callable(step) or isinstance(step, torch.nn.Module):
            raise TypeError(
                f"myext: setup must return the function that takes a step, but returned {step!r:.80}"
            )
        if inspect.isgeneratorfunction(step) or inspect.iscoroutinefunction(step):
            raise TypeError(
                "myext: setup returned a generator or coroutine function, whose call takes no step"
            )
        for _ in range(steps.warmup()):
            step()
        steps.start()
        step()
        steps.finish()  # While the step, and so the model, still lives.


@dataclass(frozen=True)
class FunctionInFile:
    file: str
    name: str
    arguments: Sequence[str]

    def run(self, steps: Steps) -> None:
        _as_python_would(self.file, self.arguments)
        # In sys.modules, so that objects of its classes can be pickled.
        loader = importlib.machinery.SourceFileLoader("__planned__", self.file)
        module = sys.modules[loader.name] = types.ModuleType(loader.name)
        module.__file__ = self.file
        loader.exec_module(module)
        if not callable(setup := getattr(module, self.name, None)):
            raise NoSuchFunction(f"{self.file} has no function {self.name!r}")
        Function(setup).run(steps)


@dataclass(frozen=True)
class Script:
    file: str
    arguments: Sequence[str]

    def run(self, steps: Steps) -> None:
        _seed(dist.get_rank())
        dist.destroy_process_group()
        _as_python_would(self.file, self.arguments)
        steps.follows_optimizers = True
        steps.start(collects_garbage=True)
        try:
            runpy.run_path(self.file, run_name="__main__")
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise
        steps.finish()


Program = Function | FunctionInFile | Script


def _as_python_would(file: str, arguments: Sequence[str]) -> None:
    sys.path.insert(0, str(Path(file).resolve().parent))
    sys.argv = [file, *arguments]


def _seed(rank: int) -> None:
    """Real ranks that set no seed draw different numbers. These draw the same in every plan."""
    seed = (1 << 31) + rank
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
