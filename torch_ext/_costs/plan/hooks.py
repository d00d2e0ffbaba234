"""What a plan patches in torch, to see what does not reach the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_ext._compat import temporary
from torch_ext._compat.dispatch import tree_leaves
from torch_ext._compat.imports import when_imported
from torch_ext._compat.modes import modes_replaced
from torch_ext._compat.patch import Hooks
from torch_ext._costs.plan import patching, sequences, training
from torch_ext._costs.plan.events import Compute, Signature
from torch_ext._costs.plan.rank import Rank
from torch_ext._costs.plan.steps import Steps
from torch_ext._graphs.calls.work import FinishedFuture

_TRANSFORMERS = "transformers.utils.import_utils"


class Current:
    steps: Steps


def _note_module(rank: Rank, original: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    rank.scopes.modules[id(module)] = module


def _note_optimizer(
    rank: Rank, original: Callable, optimizer: Optimizer, /, *args: Any, **kwargs: Any
) -> None:
    original(optimizer, *args, **kwargs)
    Current.steps.optimizers.add(optimizer)


def _call_module(rank: Rank, original: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with rank.scopes.calling(module):
        return original(module, *args, **kwargs)


def _resize(rank: Rank, original: Callable, storage: torch.UntypedStorage, size: int) -> Any:
    result = original(storage, size)
    if block := rank.memory.of_storage(storage):
        rank.memory.resize(block, size, rank.current_compute())
        block.mark("parameters")  # This is how FSDP frees gathered weights, and takes their memory again.
    return result


def _wait(rank: Rank, original: Callable, work: dist.Work, *args: Any, **kwargs: Any) -> Any:
    if posted := rank.calls.posted_for(work):
        rank.timeline.wait(posted)
    return original(work, *args, **kwargs)


def _get_future(rank: Rank, original: Callable, work: dist.Work) -> Any:
    future = original(work)
    return FinishedFuture(future.value(), work.wait) if rank.calls.posted_for(work) else future


def _result(rank: Rank, original: Callable, work: dist.Work) -> Any:
    return work.get_future().wait() if rank.calls.posted_for(work) else original(work)


def _source_rank(rank: Rank, original: Callable, work: dist.Work) -> int:
    return rank.calls.source_of(posted) if (posted := rank.calls.posted_for(work)) else original(work)


def _compare_shapes(
    rank: Rank, original: Callable, group: Any, parameters: list[Tensor], logger: Any
) -> None:
    """torch's own check takes a tensor from every rank."""
    shapes = tuple((tuple(each.shape), each.stride()) for each in parameters)
    elements = sum(each.numel() for each in parameters)
    text = f"DDP's comparison of shapes, with {len(shapes)} parameters of {elements} elements"
    rank.calls.meet(group, Signature(text, hash(shapes)))


def _order_buckets(rank: Rank, original: Callable, reducer: Any) -> bool:
    with temporary.attribute(rank, "is_ordering_buckets", True):
        return original(reducer)


class _Chunks:
    """FSDP cuts each weight into a piece for every rank, and looks at two. These are cut when it asks."""

    def __init__(self, tensor: Tensor, num_chunks: int, dim: int) -> None:
        self._tensor, self._count, self._dim = tensor, num_chunks, dim

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Tensor:
        length = self._tensor.size(self._dim)
        each = -(-length // self._count)
        start = range(self._count)[index] * each
        if length and start >= length:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(each, length - start))


def _export(rank: Rank, original: Callable, *args: Any, **kwargs: Any) -> Any:
    """It makes fake tensors of its own. `pipeline` splits a model this way."""
    with modes_replaced([]):
        return original(*args, **kwargs)


def _encode(rank: Rank, original: Callable, *args: Any, **kwargs: Any) -> Tensor:
    share, start = sequences.unpadded_share(*args, **kwargs), len(rank.timeline.log)
    output = original(*args, **kwargs)
    total = 0  # Rounded as a running sum, so that the sum is exact.
    for event in rank.timeline.log[start:]:
        if isinstance(event, Compute):
            before, total = total, total + event.flops
            event.flops = round(share * total) - round(share * before)
    return output


def _on_streams(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rank, original, *args, **kwargs: method(rank.timeline, *args, **kwargs)


def _record_event(timeline: Any, stream: Any) -> Any:
    return timeline.record(torch.cpu.Event(), stream)


_HOOKS: Hooks = {
    (nn.Module, "__init__"): _note_module,
    (nn.Module, "__setstate__"): _note_module,
    (nn.Module, "_call_impl"): _call_module,
    (torch.UntypedStorage, "resize_"): _resize,
    (Optimizer, "__init__"): _note_optimizer,
    (dist.Work, "wait"): _wait,
    (dist.Work, "is_completed"): _wait,  # The caller goes on to use the result.
    (dist.Work, "get_future"): _get_future,
    (dist.Work, "result"): _result,
    (dist.Work, "_source_rank"): _source_rank,
    (dist, "_verify_params_across_processes"): _compare_shapes,
    (dist.Reducer, "_rebuild_buckets"): _order_buckets,
    (nn.TransformerEncoder, "forward"): _encode,
    (_fsdp_common, "_chunk_with_empty"): lambda rank, original, *args, **kwargs: _Chunks(*args, **kwargs),
    (torch, "_nested_tensor_from_mask_left_aligned"): lambda *_: False,
    (torch.export, "export"): _export,
    # It draws again until all values are in range.
    (nn.init, "_no_grad_trunc_normal_"): lambda rank, original, tensor, *_, **__: nn.init.normal_(tensor),
    (torch.cpu.Stream, "record_event"): _on_streams(_record_event),
    (torch.cpu.Stream, "wait_event"): _on_streams(lambda log, own, event: log.wait_for(event, own)),
    (torch.cpu.Stream, "wait_stream"): _on_streams(
        lambda log, own, stream: log.wait_for(_record_event(log, stream), own)
    ),
    (torch.cpu.Event, "record"): _on_streams(lambda log, event, stream=None: log.record(event, stream)),
    (torch.cpu.Event, "wait"): _on_streams(lambda log, event, stream=None: log.wait_for(event, stream)),
}


def _before_optimizer(optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> Any:
    if (rank := Rank.current) is None:
        return None
    steps = rank.scopes.optimizer_steps
    steps.append(training.backward_pass())

    def outside_optimizer(closure: Any) -> Any:
        def run() -> Any:
            steps.append(None)
            try:
                return closure()
            finally:
                steps.pop()

        return run if callable(closure) else closure

    args = (optimizer, *map(outside_optimizer, args[1:2]), *args[2:])
    return args, {
        name: outside_optimizer(value) if name == "closure" else value for name, value in kwargs.items()
    }


def _after_optimizer(optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
    if rank := Rank.current:
        rank.scopes.optimizer_steps.pop()
        rank.mark_parameters([each for group in optimizer.param_groups for each in group["params"]])
        for parameter, state in optimizer.state.items():
            owners = [block.module for block in rank.memory.blocks_of([parameter])]
            rank.memory.mark(tree_leaves(state), "optimizer_state", *owners[:1])
        if not rank.scopes.optimizer_steps:  # One optimizer may step others.
            Current.steps.after_step_of(optimizer)


def install() -> None:
    patching.wrap(_HOOKS, lambda: Rank.current)
    register_optimizer_step_pre_hook(_before_optimizer)
    register_optimizer_step_post_hook(_after_optimizer)
    # It would take fake tensors for a sign of tracing, and build attention masks that a real run skips.
    when_imported(_TRANSFORMERS, lambda module: patching.replace(module, "is_fake_tensor", lambda _: False))
