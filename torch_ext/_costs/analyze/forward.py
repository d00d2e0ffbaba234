"""One forward pass, counted and logged, that leaves no trace."""

import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_ext._compat.modes import fake_mode_of
from torch_ext._compat.tensors import is_dtensor
from torch_ext._costs.counter.operators import Operator, OperatorRecorder
from torch_ext._costs.pretend.collective import Collective
from torch_ext._costs.pretend.dry_run import Logger
from torch_ext._costs.pretend.patches import restoring
from torch_ext._costs.pretend.snapshot import require_same_size
from torch_ext._costs.pretend.state import preserved, state_of
from torch_ext._costs.pretend.world import World
from torch_ext._graphs.calls.local import COMMUNICATE, answering_locally
from torch_ext._graphs.enable import enable_tracing


@dataclass(frozen=True)
class ForwardPass:
    world: World
    operators: list[Operator]
    collectives: list[Collective]
    uncounted_ops: Counter[str]
    """The dispatcher's ops that have no formula."""


def require_module(model: object, counter: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"myext: {counter} needs a torch.nn.Module, but got {type(model).__name__}")


def run_forward(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    world_size: int | None = None,
    rank: int | None = None,
    described: Collection[str] = (),
    copy_on_write: bool = False,
) -> ForwardPass:
    """The operators whose names are `described` come with their inputs and outputs."""
    state = state_of(model, [args, kwargs])
    tensors = [value for value in state if isinstance(value, Tensor)]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("myext: the model has lazy parameters, which a call would create. Run it once first")
    if any(map(_hides_its_ops, model.modules())):
        raise TypeError("myext: optimize_for_inference hides convolutions. Analyze the model from before it")
    enable_tracing()
    world = World(world_size, rank)
    if COMMUNICATE.get() and world.is_pretend:
        raise ValueError("myext: communicate=True needs a live job, and its own world size and rank")

    is_wrapper = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    called = model.get_submodule("module") if is_wrapper else model
    logger = Logger(world, communicate=COMMUNICATE.get())
    recorder = OperatorRecorder(logger.running_modules, described)
    with ExitStack() as stack:
        if not logger.communicate:
            stack.enter_context(world.entered())
            _check_meshes(tensors)
        stack.enter_context(restoring(logger.snapshot))
        stack.enter_context(preserved(model, state, copy_on_write=copy_on_write))
        stack.enter_context(fake_mode_of(tensors))
        for name, module in model.named_modules():
            stack.enter_context(_tracked(module, name, logger.running_modules))
            if isinstance(module, nn.TransformerEncoder):
                # Or else a padding mask would shrink the count in inference.
                module.use_nested_tensor = False
        with answering_locally(logger), torch.jit.optimized_execution(False), recorder.recording():
            called(*args, **(kwargs or {}))
    return ForwardPass(world, recorder.operators, logger.log, recorder.uncounted)


def _hides_its_ops(module: nn.Module) -> bool:
    """torch.jit.optimize_for_inference makes convolutions that bypass the dispatcher."""
    if not isinstance(module, torch.jit.ScriptModule):
        return False
    script: Any = module._c
    graphs = (script._get_method(name).graph for name in script._method_names())
    return any(graph.findAllNodes("prim::mkldnn_convolution") for graph in graphs)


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
