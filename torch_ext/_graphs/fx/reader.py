"""While a graph is being captured, hands the calls of a group's methods to a recorder, and makes none."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ext._compat.dispatch import OpOverload, TorchDispatchMode, outside_all_modes, tree_map_only
from torch_ext._compat.patch import Hooks, applied, patches_for
from torch_ext._graphs.calls.call import Call, op_result, read_call
from torch_ext._graphs.calls.callers import refuse_object_collective
from torch_ext._graphs.calls.forms import COLLECTIVE_NAME, FORM_OF_OP
from torch_ext._graphs.calls.work import finished_work
from torch_ext._graphs.fx.recorder import Recorder
from torch_ext._graphs.fx.work import UnknownRank

# Each says which recorder, if any, is at work in the calling thread.
recorder_finders: list[Callable[[], Recorder | None]] = []


def _current_recorder() -> Recorder | None:
    return next(filter(None, (find() for find in recorder_finders)), None)


class _Catcher(TorchDispatchMode):
    call: Call

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func not in FORM_OF_OP:
            return func(*args, **kwargs or {})
        self.call = read_call(func, args)
        return op_result(func, args, finished_work([]))


def _read(method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Call:
    """The call that `method` would dispatch. It gets stand-ins, since it would fix the value of a symbol."""
    tensors: list[Tensor] = []
    symbols: list[torch.SymInt] = []

    def stand_in(value: Tensor | torch.SymInt) -> Tensor | int:
        if isinstance(value, Tensor):
            tensors.append(value)
            return torch.full((), len(tensors) - 1, device="cpu")
        symbols.append(value)
        return -len(symbols)

    def with_stand_ins(argument: Any) -> Any:
        # Only split sizes may stay symbolic, and they come in lists.
        if isinstance(argument, torch.SymInt):
            return int(argument)
        return tree_map_only((Tensor, torch.SymInt), stand_in, argument)

    def restored(splits: Sequence[int]) -> list[Any]:
        return [symbols[-1 - size] if -len(symbols) <= size < 0 else size for size in splits]

    with outside_all_modes():
        args = tuple(map(with_stand_ins, args))
        kwargs = {name: with_stand_ins(value) for name, value in kwargs.items()}
        with _Catcher() as catcher:
            method(*args, **kwargs)
        call = catcher.call
        call.outputs = [tensors[int(index)] for index in call.outputs]
        call.inputs = [tensors[int(index)] for index in call.inputs]
    call.output_splits, call.input_splits = restored(call.output_splits), restored(call.input_splits)
    return call


def _collective(recorder: Recorder, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return recorder.record(_read(method, args, kwargs))


def _refuse_earlier_work(recorder: Recorder, *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "myext: cannot capture the wait for a call that was started outside the captured code. "
        "Start it and wait for it on the same side"
    )


def _refuse_objects(recorder: Recorder, pickle: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    refuse_object_collective()
    return pickle(*args, **kwargs)


def _pass_unknown_rank(
    recorder: Recorder, function: Any, group: Any, rank: Any, *rest: Any, **named: Any
) -> Any:
    return rank if isinstance(rank, UnknownRank) else function(group, rank, *rest, **named)


_HOOKS: Hooks = {
    **{
        (dist.ProcessGroup, name): _collective
        for name in filter(COLLECTIVE_NAME.fullmatch, vars(dist.ProcessGroup))
    },
    (dist.ProcessGroup, "_start_coalescing"): lambda recorder, _, *args: recorder.start_batch(*args),
    (dist.ProcessGroup, "_end_coalescing"): lambda recorder, _, *args: recorder.end_batch(*args),
    **{(dist.Work, name): _refuse_earlier_work for name in ("wait", "get_future", "is_completed")},
    (dist.distributed_c10d, "_object_to_tensor"): _refuse_objects,
    # dist.recv passes the sender's rank to these.
    (dist.distributed_c10d, "get_global_rank"): _pass_unknown_rank,
    (dist.distributed_c10d, "_check_not_self_rank"): _pass_unknown_rank,
}
_PATCHES = patches_for(_HOOKS, _current_recorder)


def intercepting() -> AbstractContextManager:
    """The patches last only as long as a capture, so eager calls never pay for them."""
    return applied(_PATCHES)


def has_own_methods(arguments: Sequence[Any]) -> bool:
    """Whether a call may go to a subclass of ProcessGroup, whose methods the patches do not reach."""
    groups: list[Any] = [value for value in arguments if isinstance(value, dist.ProcessGroup)]
    return any(type(group) is not dist.ProcessGroup for group in groups or [dist.group.WORLD])
