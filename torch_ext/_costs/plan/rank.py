"""One pretend rank: the dispatch mode under which it runs the user's code."""

import gc
import os
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torch_ext._compat.dispatch import tree_map_only
from torch_ext._compat.functional import FUNCTIONAL_OPS, WAIT_TENSOR, WRAP_TENSOR
from torch_ext._compat.modes import EagerMode, is_faking, unset_fake_temporarily
from torch_ext._compat.tensors import has_values, is_wrapper, tensors_in
from torch_ext._costs.counter import torch_ops
from torch_ext._costs.counter.counter import cost_of, parts_of
from torch_ext._costs.counter.op_families import may_be_heavy
from torch_ext._costs.plan import sequences, training
from torch_ext._costs.plan.calls import Calls
from torch_ext._costs.plan.events import Compute
from torch_ext._costs.plan.gpu import device, kernels
from torch_ext._costs.plan.link import Link
from torch_ext._costs.plan.memory import Block
from torch_ext._costs.plan.scopes import Scopes
from torch_ext._costs.plan.source_lines import current_line
from torch_ext._costs.plan.tensors import Tensors
from torch_ext._costs.plan.timeline import Timeline
from torch_ext._costs.pretend.fakes import DEVICE_OP, Effects, Fakes, FakeTensor, effects_of
from torch_ext._costs.pretend.snapshot import Snapshot
from torch_ext._costs.pretend.world import World
from torch_ext._graphs.calls.bookkeeping import needs_values, on_cpu
from torch_ext._graphs.calls.call import op_result, read_call
from torch_ext._graphs.calls.callers import object_collective
from torch_ext._graphs.calls.forms import FORM_OF_OP
from torch_ext._graphs.calls.local import LocalAnswers

_aten = torch.ops.aten
_LIFT = _aten.lift_fresh.default
_STORES_GRADIENT = (_aten.detach.default, _aten.clone.default, _aten.add_.Tensor, _aten.add.Tensor)


class _Thread(threading.local):
    is_loading = False
    """Whether it runs a data loader's code, which gets real tensors."""


class Rank(EagerMode, LocalAnswers):
    current: ClassVar["Rank | None"] = None
    has_peers = True

    def __init__(self, rank: int, world_size: int, link: Link, fakes: Fakes) -> None:
        super().__init__()
        self.link, self.snapshot = link, Snapshot()
        self.timeline, self.scopes, self.tensors = Timeline(link.log), Scopes(), Tensors(fakes, link.resolve)
        self.memory = self.tensors.memory
        self.calls = Calls(rank, world_size, link, self.timeline, self.scopes, self.tensors)
        self.world = World(world_size, rank, self.calls.join)
        self.unsupported_ops: Counter[str] = Counter()
        self.thread = _Thread()
        self.is_ordering_buckets = False
        self._last_phase = "forward"
        self._lock = threading.RLock()  # The program's threads take turns.
        os.register_at_fork(after_in_child=self._become_worker)

    def _become_worker(self) -> None:
        self._lock, _Thread.is_loading, self.thread.is_loading = threading.RLock(), True, True
        self.timeline.is_measuring = False
        gc.enable()

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is DEVICE_OP and isinstance(args[0], FakeTensor):
            return device.device_of(args[0])
        if any(map(is_wrapper, types)):
            return NotImplemented  # DTensor and its kin go first, and the ops on their shards come back here.
        with self._lock, torch._C.DisableTorchFunction():
            return self._dispatch(func, types, args, device.without_cuda(kwargs or {}))

    def _dispatch(self, func: Any, types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.calls.newest_work = None
        if not types and func not in FORM_OF_OP and object_collective():
            with unset_fake_temporarily():
                return func(*args, **on_cpu(kwargs))  # On pickles. There are a few of these for each peer.
        if func.namespace == "profiler" or torch_ops.is_inferring_shapes():
            return func(*args, **kwargs)
        if is_faking():  # The program has entered a FakeTensorMode of its own.
            with unset_fake_temporarily():
                return self._dispatch(func, types, args, kwargs)

        is_real = not types and self._is_read_by_torch(args, kwargs)
        if func in FORM_OF_OP:
            with torch.no_grad():
                return op_result(func, args, self.calls.start(read_call(func, args), is_real=is_real))
        if func is WAIT_TENSOR:
            self.calls.settle(filter(None, [self.memory.find(args[0])]))
            return args[0]
        if func in FUNCTIONAL_OPS or torch_ops.name_of(func) == WRAP_TENSOR:
            return self._run(func, types, args, kwargs)
        if is_real:
            return func(*args, **on_cpu(kwargs))
        if self.thread.is_loading and (real := self._real_arguments(func, args, kwargs)):
            return func(*real[0], **real[1])
        if parts := kernels.kernel_for(func) or sequences.KERNELS.get(func) or parts_of(func, args):
            with self:
                return parts(*args, **kwargs)
        if not types and effects_of(func).is_view and func is not _LIFT and has_values(args[0]):
            return func(*args, **kwargs)
        return self._run_on_fakes(func, args, kwargs)

    def _real_arguments(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """None unless all have values, and the op stays on the CPU and writes no fake."""
        written = effects_of(op).written_in(args, kwargs)
        is_for_gpu = any(
            type(each) is torch.device and each == device.GPU for each in (*args, *kwargs.values())
        )
        if is_for_gpu or not all(map(self.tensors.is_as_it_was, written)):
            return None
        real = {}
        for tensor in tensors_in(*args, *kwargs.values()):
            if self.tensors.is_as_it_was(tensor):
                real[id(tensor)] = tensor
            elif not device.is_on_gpu(tensor):
                lazy = self.tensors.lazy(self.tensors.adopt(tensor, None))
                real[id(tensor)] = self.tensors.read(lazy, is_loading=True)
            if real.get(id(tensor)) is None:
                return None
        return tree_map_only(Tensor, lambda tensor: real[id(tensor)], (args, kwargs))

    def _is_read_by_torch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if self.is_ordering_buckets:
            return not (kwargs.get("dtype") or torch.int).is_floating_point
        return needs_values(args, kwargs)

    def _run_on_fakes(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is _LIFT:
            return self.tensors.adopt_for_good(args[0], self.current_compute())
        if len(args) > 1 and isinstance(args[1], torch.UntypedStorage):
            args = (args[0], self.tensors.stand_in_for(args[1]), *args[2:])
        inputs = [*tensors_in(*args, *kwargs.values())]
        if not all(map(self.tensors.fakes.owns, inputs)):
            args, kwargs = tree_map_only(Tensor, lambda tensor: self._adopt(op, tensor), (args, kwargs))
            inputs = [*tensors_in(*args, *kwargs.values())]

        effects = effects_of(op)
        blocks = [self.memory.find(tensor) for tensor in inputs]
        pending = self.calls.settle(filter(None, blocks)) if effects.touches_data else ()
        during = self._compute(inputs, blocks, effects) if self.timeline.is_measuring else None
        result, written = self.tensors.run(op, effects, args, kwargs, during)
        for block in written:
            block.pending, block.phase = pending, during.phase if during else "forward"
        if during:
            self._count(during, op, effects, args, kwargs, result)
        return result

    def _adopt(self, op: Any, tensor: Tensor) -> Tensor:
        if type(tensor) is nn.Parameter and tensor.requires_grad and op is not _aten.detach.default:
            raise ValueError(
                f"myext: the code at {current_line()} uses a parameter that was made outside the plan, and "
                "would give it a fake gradient. Build the model inside setup"
            )
        return self.tensors.adopt(tensor, None)

    def current_compute(self) -> Compute | None:
        if not self.timeline.is_measuring:
            return None
        return self.timeline.compute(self.scopes.phase() or self._last_phase, self.scopes.module())

    def _compute(self, inputs: list[Tensor], blocks: list[Block | None], effects: Effects) -> Compute:
        phase = self.scopes.phase() or _phase_by_data(inputs, blocks)
        if self._last_phase == "backward" and training.running_node() is None and phase != "backward":
            self.mark_modules()
        self._last_phase = phase
        for block in blocks:
            if block and block.received_by and effects.touches_data:
                block.received_by.phase, block.received_by = phase, None
        return self.timeline.compute(phase, self.scopes.module())

    def _count(
        self, during: Compute, op: Any, effects: Effects, args: Sequence[Any], kwargs: Any, result: Any
    ) -> None:
        leaf = training.accumulated_leaf(training.running_node()) if op in _STORES_GRADIENT else None
        if isinstance(leaf, nn.Parameter):
            self.memory.mark([leaf], "parameters")
            self.memory.mark([result], "gradients", during.module)
        if not effects.touches_data:
            return
        cost = cost_of(op, args, kwargs, result)
        if cost and cost.products:
            during.flops += cost.products
            if during.phase == "backward" and self.scopes.is_recomputing():
                during.recomputed_flops += cost.products
            return
        if cost is None and not torch_ops.is_free(op) and may_be_heavy(name := torch_ops.name_of(op)):
            self.unsupported_ops[name] += 1
        read = (value for key, value in [*enumerate(args), *kwargs.items()] if key not in effects.unread)
        for tensor in tensors_in(*read, result):
            if block := self.memory.find(tensor):
                during.moved_bytes += min(tensor.nbytes, block.nbytes)

    def mark_modules(self) -> None:
        for root in self.scopes.roots():
            for module in root.modules():
                self.mark_parameters(list(module.parameters(recurse=False)), self.scopes.name_of(module))
                self.memory.mark(module.buffers(recurse=False), "buffers", self.scopes.name_of(module))

    def mark_parameters(self, parameters: list[Any], module: str | None = None) -> None:
        self.memory.mark(parameters, "parameters", module)
        self.memory.mark((each.grad for each in parameters if each.is_leaf), "gradients", module)


def _phase_by_data(inputs: list[Tensor], blocks: list[Block | None]) -> str:
    """Work on gradients, such as clipping them or an update written by hand, is the optimizer's."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return "forward"
    for tensor, block in zip(inputs, blocks, strict=True):
        if block and block.phase != "forward" and block.kind != "parameters" and not tensor.requires_grad:
            return "optimizer"
    return "forward"


def active_rank() -> Rank | None:
    """The rank, unless the plan's own code or a tracer is running: those take its mode off the stack."""
    return Rank.current if device.is_in_program() else None
