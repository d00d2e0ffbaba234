"""What a plan patches in torch while it lasts, to see what does not reach the dispatcher.

Only the threads of pretend ranks get the replacements.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_ext._compat.dispatch import outside_all_modes, tree_leaves
from torch_ext._compat.modes import modes_replaced
from torch_ext._compat.patch import Patch
from torch_ext._costs.plan import training
from torch_ext._costs.plan.calls import WatchedFuture
from torch_ext._costs.plan.events import Signature
from torch_ext._costs.plan.rank import Rank
from torch_ext._costs.plan.unknown import UnknownNumber, ValueNeeded
from torch_ext._costs.pretend.fakes import FakeTensor
from torch_ext._graphs.calls.callers import object_collective


class _Thread(threading.local):
    rank: Rank | None = None


thread = _Thread()


def _note_module(rank: Rank, original: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    rank.scopes.modules[id(module)] = module


def _call_module(rank: Rank, original: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with rank.scopes.calling(module):
        return original(module, *args, **kwargs)


def _resize(rank: Rank, original: Callable, storage: torch.UntypedStorage, size: int) -> Any:
    result = original(storage, size)
    if block := rank.memory.of_storage(storage):
        rank.memory.resize(block, size, rank.current_compute())
        block.mark("parameters")  # This is how FSDP frees gathered weights, and takes their memory again.
    return result


def _item(rank: Rank, original: Callable, tensor: Tensor) -> Any:
    try:
        return original(tensor)
    except ValueNeeded:
        rank.tensors.refusal = None
        return UnknownNumber()


def _tolist(rank: Rank, original: Callable, tensor: Tensor) -> Any:
    if (value := rank.tensors.value(tensor)) is not None:
        with outside_all_modes():
            return value.tolist()
    return functools.reduce(lambda inner, size: [inner] * size, reversed(tensor.shape), UnknownNumber())  # type: ignore[arg-type, return-value]


def _numpy(rank: Rank, original: Callable, tensor: Tensor, **options: Any) -> Any:
    if (value := rank.tensors.value(tensor)) is None:
        raise rank.tensors.refuse("it calls numpy()")
    with outside_all_modes():
        return value.numpy().copy()


def _format(rank: Rank, original: Callable, tensor: Tensor, spec: str) -> str:
    return format(tensor.item(), spec) if tensor.dim() == 0 else original(tensor, spec)


def _pickle(rank: Rank, original: Callable, tensor: Tensor, protocol: int) -> Any:
    if (value := rank.tensors.value(tensor)) is not None:
        with outside_all_modes():
            return value.clone().__reduce_ex__(protocol)
    if object_collective() is None:
        raise rank.tensors.refuse("it pickles or saves one")
    return _unpickle, (tensor.shape, tensor.dtype, tensor.device)


def _unpickle(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    assert thread.rank is not None
    with outside_all_modes():
        return thread.rank.tensors.empty(shape, dtype, device, thread.rank.current_compute())


def _wait(rank: Rank, original: Callable, work: dist.Work, *args: Any, **kwargs: Any) -> Any:
    if posted := rank.calls.posted_for(work):
        rank.timeline.wait(posted)
    return original(work, *args, **kwargs)


def _get_future(rank: Rank, original: Callable, work: dist.Work) -> Any:
    return WatchedFuture(original(work).value(), work.wait) if rank.calls.posted_for(work) else original(work)


def _result(rank: Rank, original: Callable, work: dist.Work) -> Any:
    return work.get_future().wait() if rank.calls.posted_for(work) else original(work)


def _source_rank(rank: Rank, original: Callable, work: dist.Work) -> int:
    return rank.job.source_of(posted) if (posted := rank.calls.posted_for(work)) else original(work)


def _compare_shapes(
    rank: Rank, original: Callable, group: Any, parameters: list[Tensor], logger: Any
) -> None:
    """torch's own check takes a tensor from every rank."""
    shapes = tuple((tuple(each.shape), each.stride()) for each in parameters)
    elements = sum(each.numel() for each in parameters)
    text = f"DDP's comparison of shapes, with {len(shapes)} parameters of {elements} elements"
    rank.calls.meet(group, Signature(text, hash(shapes)))


def _order_buckets(rank: Rank, original: Callable, reducer: Any) -> bool:
    rank.is_ordering_buckets = True
    try:
        return original(reducer)
    finally:
        rank.is_ordering_buckets = False


def _export(rank: Rank, original: Callable, *args: Any, **kwargs: Any) -> Any:
    """It makes fake tensors of its own. `pipeline` splits a model this way."""
    with modes_replaced([]):
        return original(*args, **kwargs)


def _on_streams(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rank, original, *args, **kwargs: method(rank.timeline, *args, **kwargs)


def _record_event(timeline: Any, stream: Any) -> Any:
    return timeline.record(torch.cpu.Event(), stream)


_HOOKS: dict[tuple[Any, str], Callable[..., Any]] = {
    (nn.Module, "__init__"): _note_module,
    (nn.Module, "__setstate__"): _note_module,
    training.MODULE_CALL: _call_module,
    (torch.UntypedStorage, "resize_"): _resize,
    **{(kind, "item"): _item for kind in training.TENSOR_CLASSES},
    (FakeTensor, "tolist"): _tolist,
    (FakeTensor, "numpy"): _numpy,
    (FakeTensor, "__format__"): _format,
    (FakeTensor, "__reduce_ex__"): _pickle,
    (FakeTensor, "data_ptr"): lambda *_: 0,  # deepcopy asks, and would be warned.
    (dist.Work, "wait"): _wait,
    (dist.Work, "is_completed"): _wait,  # The caller goes on to use the result.
    (dist.Work, "get_future"): _get_future,
    (dist.Work, "result"): _result,
    training.SOURCE_RANK: _source_rank,
    training.DDP_SHAPE_CHECK: _compare_shapes,
    training.DDP_BUCKET_ORDER: _order_buckets,
    (torch.export, "export"): _export,
    # It would serve the whole process, and in torch 2.11 it is freed when the rank's thread ends.
    training.FAKE_CUDA_GUARD: lambda *_: None,
    # It draws again until all values are in range.
    training.TRUNCATED_NORMAL: lambda rank, original, tensor, *_, **__: nn.init.normal_(tensor),
    (torch.cpu.Stream, "record_event"): _on_streams(_record_event),
    (torch.cpu.Stream, "wait_event"): _on_streams(lambda log, own, event: log.wait_for(event, own)),
    (torch.cpu.Stream, "wait_stream"): _on_streams(
        lambda log, own, stream: log.wait_for(_record_event(log, stream), own)
    ),
    (torch.cpu.Event, "record"): _on_streams(lambda log, event, stream=None: log.record(event, stream)),
    (torch.cpu.Event, "wait"): _on_streams(lambda log, event, stream=None: log.wait_for(event, stream)),
    # FSDP2 asks for it when it has an event, which on a real CPU it never has.
    (torch.accelerator, "current_stream"): lambda *_: torch.cpu.current_stream(),
}


def _patch(owner: Any, name: str, hook: Callable[..., Any]) -> Patch:
    return Patch.wrapping(owner, name, hook, lambda: thread.rank)


def _before_optimizer(optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> Any:
    if (rank := thread.rank) is None:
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
    if rank := thread.rank:
        rank.scopes.optimizer_steps.pop()
        rank.mark_parameters([each for group in optimizer.param_groups for each in group["params"]])
        rank.memory.mark(tree_leaves(list(optimizer.state.values())), "optimizer_state")


@contextmanager
def hooked() -> Iterator[None]:
    with ExitStack() as stack:
        for (owner, name), hook in _HOOKS.items():
            stack.enter_context(_patch(owner, name, hook))
        stack.enter_context(register_optimizer_step_pre_hook(_before_optimizer))
        stack.enter_context(register_optimizer_step_post_hook(_after_optimizer))
        yield
