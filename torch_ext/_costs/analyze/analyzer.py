"""`analyze`: one forward pass, counted and logged."""

import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torch_ext._compat.functional import is_dtensor
from torch_ext._compat.modes import fake_mode_of
from torch_ext._costs.analyze.report import Report, heavy_ops_notice, owners
from torch_ext._costs.counter.counter import Cost, OpCounter
from torch_ext._costs.counter.op_families import FAMILIAR_NAMES
from torch_ext._costs.pretend.dry_run import Logger
from torch_ext._costs.pretend.modules import hides_its_ops
from torch_ext._costs.pretend.patches import restoring
from torch_ext._costs.pretend.snapshot import require_same_size
from torch_ext._costs.pretend.state import preserved, state_of
from torch_ext._costs.pretend.world import World
from torch_ext._graphs.enable import enable_tracing
from torch_ext._graphs.jit.local import answering_locally
from torch_ext._graphs.jit.options import COMMUNICATE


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
    if not isinstance(model, nn.Module):
        raise TypeError(f"myext: analyze needs a torch.nn.Module, but got {type(model).__name__}")
    state = state_of(model, [inputs, kwargs])
    tensors = [value for value in state if isinstance(value, Tensor)]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("myext: the model has lazy parameters, which a call would create. Run it once first")
    if any(map(hides_its_ops, model.modules())):
        raise TypeError("myext: optimize_for_inference hides convolutions. Analyze the model from before it")
    enable_tracing()
    world = World(world_size, rank)
    if COMMUNICATE.get() and world.is_pretend:
        raise ValueError("myext: communicate=True needs a live job, and its own world size and rank")

    is_wrapper = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    args = inputs if type(inputs) is tuple else (inputs,)
    called = model.get_submodule("module") if is_wrapper else model
    logger = Logger(world, communicate=COMMUNICATE.get())
    tally = _Tally(logger.running_modules)
    with ExitStack() as stack:
        if not logger.communicate:
            stack.enter_context(world.entered())
            _check_meshes(tensors)
        stack.enter_context(restoring(logger.snapshot))
        stack.enter_context(preserved(model, state))
        stack.enter_context(fake_mode_of(tensors))
        for name, module in model.named_modules():
            stack.enter_context(_tracked(module, name, logger.running_modules))
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = (
                    False  # Or else a padding mask would shrink the count in inference.
                )
        with answering_locally(logger), torch.jit.optimized_execution(False), OpCounter(tally.record):
            called(*args, **(kwargs or {}))

    report = Report(
        world_size=world.size,
        rank=world.rank,
        flops_by_module={name: tally.multiply_adds(name) for name, _ in model.named_modules()},
        collectives=logger.log,
        unsupported_ops=dict(sorted(tally.uncounted.items())),
    )
    if notice := heavy_ops_notice(report.unsupported_ops):
        warnings.warn(f"myext: {notice}", stacklevel=2)
    return report


class _Tally:
    def __init__(self, running_modules: list[str]) -> None:
        self._running_modules = running_modules
        self._flops: Counter[str] = Counter()
        self.uncounted: Counter[str] = Counter()

    def record(self, op: str, cost: Cost | None) -> None:
        if cost is None:
            self.uncounted[FAMILIAR_NAMES.get(op, op)] += 1
            return
        for owner in owners(self._running_modules[-1] if self._running_modules else ""):
            self._flops[owner] += cost.products + cost.per_element

    def multiply_adds(self, module: str) -> int:
        return self._flops[module] // 2


def _check_meshes(tensors: list[Tensor]) -> None:
    for mesh in {tensor.device_mesh for tensor in tensors if is_dtensor(tensor)}:  # type: ignore[attr-defined]
        try:
            groups = mesh.get_all_groups() if mesh.get_coordinate() is not None else []
        except RuntimeError as error:
            raise RuntimeError(
                "myext: the groups of this model's mesh are gone. "
                "If a dry run made them, call analyze inside that dry run"
            ) from error
        for size, group in zip(mesh.shape, groups, strict=False):
            require_same_size(size, group.size())


@contextmanager
def _tracked(module: nn.Module, name: str, running: list[str]) -> Iterator[None]:
    thread = threading.get_ident()

    def enter(*_: Any) -> None:
        if threading.get_ident() == thread:
            running.append(name)

    def leave(*_: Any) -> None:
        if threading.get_ident() == thread:
            running.pop()

    # Outermost, so that the collectives in a module's own hooks count as the module's. A TorchScript module
    # refuses these methods, though it runs its hooks when Python calls it.
    with (
        nn.Module.register_forward_pre_hook(module, enter, prepend=True),
        nn.Module.register_forward_hook(module, leave, always_call=True),
    ):
        yield
