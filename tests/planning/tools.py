import inspect
import json
import tempfile
from pathlib import Path

import torch.distributed as dist

import torch_ext


def plan_of(step, world_size=4, ranks="all", **options):
    """`step` gets its rank."""
    return torch_ext.plan(lambda: lambda: step(dist.get_rank()), world_size, ranks, **options)


def results_of(step, world_size=1, ranks="all", **options):
    """The plan of one step, and what it returned on each rank that finished it."""
    with tempfile.TemporaryDirectory() as folder:

        def report(rank):
            Path(folder, str(rank)).write_text(json.dumps(step(rank)))

        plan = plan_of(report, world_size, ranks, warmup=0, **options)
        return plan, {int(file.name): json.loads(file.read_text()) for file in Path(folder).iterdir()}


def result_of(function):
    return results_of(lambda rank: function())[1][0]


def marked_lines(function):
    """The `file:line` of each line of `function` that ends in "# here"."""
    lines, first = inspect.getsourcelines(function)
    file = inspect.getsourcefile(function)
    return [f"{file}:{first + at}" for at, line in enumerate(lines) if line.endswith("# here\n")]


def training(model, x, optimizer):
    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
