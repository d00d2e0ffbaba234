"""`analyze`: the report of one forward pass."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from torch_ext._costs.analyze import statistics
from torch_ext._costs.analyze.forward import require_module, run_forward
from torch_ext._costs.analyze.report import Report, heavy_ops_notice
from torch_ext._costs.counter.op_families import FAMILIAR_NAMES


def analyze(
    model: nn.Module,
    inputs: Any,
    world_size: int | None = None,
    rank: int | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> Report:
    """Counts the compute and the communication of one forward pass on one rank, without communicating.

    The model, its inputs and the random state are left as they were. Warns if an op that may be heavy has no
    formula: give it one with ``torch.utils.flop_counter.register_flop_formula``.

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
    require_module(model, "analyze")
    args = inputs if type(inputs) is tuple else (inputs,)
    run = run_forward(model, args, kwargs, world_size=world_size, rank=rank)
    modules = [name for name, _ in model.named_modules()]
    flops = statistics.add_up(run.operators, modules, statistics.flops)
    parameters = statistics.parameter_count(model)
    report = Report(
        world_size=run.world.size,
        rank=run.world.rank,
        flops_by_module=flops.totals(),
        flops_by_operator=dict(flops.counts[""]),
        activations_by_module=statistics.add_up(run.operators, modules, statistics.activations).totals(),
        parameters_by_module={name: parameters[name] for name in modules},
        collectives=run.collectives,
        unsupported_ops=dict(sorted((FAMILIAR_NAMES.get(op, op), n) for op, n in run.uncounted_ops.items())),
    )
    if notice := heavy_ops_notice(report.unsupported_ops):
        warnings.warn(f"myext: {notice}", stacklevel=2)
    return report
