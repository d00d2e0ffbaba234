"""`analyze`: one forward pass, counted and logged."""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..tracing import enable_tracing
from ..tracing.functions import refuse_dtensors
from ..tracing.local import answering_locally
from ..tracing.options import COMMUNICATE
from .dry import Logger
from .flops import count_flops, require_fvcore, tensors_in
from .report import Report
from .state import preserved, tensors_of
from .world import World


def analyze(
    model: nn.Module,
    inputs: Any,
    world_size: int | None = None,
    rank: int | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> Report:
    """Counts the compute and the communication of one forward pass on one rank, without communicating.

    The model, its inputs and the random state are left as they were. Needs fvcore.

    Args:
        model: the module to call. Of a DDP or DataParallel wrapper, the wrapped module is called.
        inputs: its argument, or a tuple of its positional arguments.
        world_size, rank: the job to pretend, as in `dry_run`.
        kwargs: its keyword arguments.

    >>> import torch, torch.distributed as dist, torch_ext
    >>> class RowParallel(torch.nn.Linear):
    ...     def forward(self, x):
    ...         y = super().forward(x)
    ...         dist.all_reduce(y)
    ...         return y
    >>> report = torch_ext.analyze(RowParallel(10, 5, bias=False), torch.ones(2, 10), world_size=4)
    >>> report.flops, [(call.kind, call.ring_bytes) for call in report.collectives]
    (100, [('all_reduce', 60)])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"myext: analyze needs a torch.nn.Module, but got {type(model).__name__}")
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors_of(model)):
        raise ValueError("myext: the model has lazy parameters, which a call would create. Run it once first")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("myext: fvcore cannot look inside a TorchScript module. Analyze the eager model")
    require_fvcore()
    enable_tracing()
    world = World(world_size, rank)
    if COMMUNICATE.get() and world.is_pretend:
        raise ValueError("myext: communicate=True needs a live job, and its own world size and rank")

    is_wrapper = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    args = inputs if type(inputs) is tuple else (inputs,)
    called = model.get_submodule("module") if is_wrapper else model
    call = functools.partial(called, *args, **(kwargs or {}))
    tensors = list(tensors_in([tensors_of(model), args, kwargs]))
    refuse_dtensors(tensors)
    logger = Logger(world, communicate=COMMUNICATE.get())
    with ExitStack() as stack:
        stack.enter_context(preserved(model, tensors))
        if not logger.communicate:
            stack.enter_context(world.entered())
        stack.enter_context(answering_locally(logger))
        flops, unsupported_ops = count_flops(model, call, tensors, logger.running_modules)
    return Report(
        world_size=world.size,
        rank=world.rank,
        flops_by_module=flops,
        collectives=logger.log,
        unsupported_ops=unsupported_ops,
    )
