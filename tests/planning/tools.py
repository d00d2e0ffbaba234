import inspect

import torch.distributed as dist

import torch_ext


def plan_of(step, world_size=4, ranks="all", **options):
    """`step` gets its rank."""
    return torch_ext.plan(lambda: lambda: step(dist.get_rank()), world_size, ranks, **options)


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
