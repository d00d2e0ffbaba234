"""DistributedDataParallel, and the composable `replicate` that is built on it.

The wrapper remembers whether to broadcast buffers, and its reducer plans new buckets after its first step and
broadcasts them in the second. A rank that took a dry step alone would be out of step with its peers.
"""

import copy
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Variable
from torch.distributed._composable.replicate import _ReplicateState
from torch.nn.parallel import DistributedDataParallel

from torch_ext._compat.patch import Hooks
from torch_ext._costs.pretend.snapshot import Snapshot

_STEP_STATE = (
    "_has_rebuilt_buckets",
    "_lazy_init_ran",
    "_static_graph_delay_allreduce_enqueued",
    "logger",
    "process_group",
    "reducer",
    "require_forward_param_sync",
)


class _ReducerGuard:
    """Stands for the real reducer, whose hooks see the gradients of a dry run too.

    Nothing disarms a reducer: after a dry forward pass alone, it would reduce a real one under `no_sync`.
    So it meets the first gradient unarmed. If it reduces that all the same, a real forward pass has
    armed it, and it is armed again afterwards.
    """

    def __init__(self, snapshot: Snapshot, afterwards: ExitStack, wrapper: Any) -> None:
        self._afterwards, self._wrapper, self._reducer = afterwards, wrapper, wrapper.reducer
        self._has_rebuilt_buckets = wrapper._has_rebuilt_buckets
        self._has_graph_to_learn = wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued
        self._expects_backward = self._has_seen_gradient = False
        self._missed: int | None = None
        for index, parameter in enumerate(wrapper._build_params_for_reducer()[0]):
            hook = functools.partial(self._before_reduction, index)
            snapshot.enter_context(parameter.register_post_accumulate_grad_hook(hook))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def prepare_for_backward(self, outputs: list[Tensor]) -> None:
        self._expects_backward = True

    def _before_reduction(self, index: int, parameter: Tensor) -> None:
        if self._missed is not None:
            self._catch_up()
        elif self._expects_backward or not self._has_seen_gradient:
            self._missed = index
            # The next gradient finds out what the reducer made of this one, but there may be none.
            Variable._execution_engine.queue_callback(self._catch_up)

    def _catch_up(self) -> None:
        index, self._missed = self._missed, None
        if index is None:
            return
        is_first, self._has_seen_gradient = not self._has_seen_gradient, True
        if is_first and self._has_graph_to_learn:  # It has begun to learn from this pass, and cannot forget.
            self._afterwards.callback(self._arm)
            self._afterwards.callback(_replace_reducer, self._wrapper)
            self._afterwards.callback(self._reducer._remove_autograd_hooks)
        elif is_first and self._is_reducing():
            self._afterwards.callback(self._arm)
            if not self._has_rebuilt_buckets:  # Or else it would plan them from this pass.
                self._reducer._reset_state()
        elif self._expects_backward:
            self._reducer.prepare_for_backward([])
            self._reducer._autograd_hook(index)
        self._expects_backward = False

    def _arm(self) -> None:
        self._wrapper.reducer.prepare_for_backward([])

    def _is_reducing(self) -> bool:
        try:
            self._reducer._check_reducer_finalized()
        except RuntimeError:
            return True
        return False


def _before_forward(
    snapshot: Snapshot, original: Callable, wrapper: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if snapshot.is_new(wrapper):
        _save(snapshot, wrapper)
    return original(wrapper, *args, **kwargs)


def _save(snapshot: Snapshot, wrapper: Any) -> None:
    reducer = vars(wrapper).get("reducer")
    afterwards = snapshot.enter_context(ExitStack())  # Once the wrapper has its own reducer back.
    snapshot.keep(wrapper, _STEP_STATE)
    group = wrapper.process_group
    if group.group_desc == "default_pg":
        wrapper.process_group = dist.group.WORLD
    if isinstance(reducer, dist.Reducer):
        wrapper.reducer = _ReducerGuard(snapshot, afterwards, wrapper)
    has_settled = wrapper._has_rebuilt_buckets and wrapper.process_group is group
    if reducer and not has_settled:
        _replace_reducer(wrapper)
        snapshot.callback(wrapper.reducer._remove_autograd_hooks)
    for _, hook_state in wrapper._comm_hooks:
        _save_hook_state(snapshot, hook_state)


def _replace_reducer(wrapper: Any) -> None:
    """Does what unpickling a wrapper does, which needs no peers."""
    parameters, expect_sparse_gradient = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    wrapper._ddp_init_helper(parameters, expect_sparse_gradient, names, wrapper.static_graph)
    if wrapper.static_graph:
        wrapper.static_graph = False
        wrapper._set_static_graph()
    for hook, hook_state in wrapper._comm_hooks:
        dist._register_comm_hook(wrapper.reducer, hook_state, hook)


def _save_hook_state(snapshot: Snapshot, state: Any) -> None:
    """torch's own hooks count steps, and PowerSGD carries the results of its collectives to the next one."""
    for kind in type(state).__mro__:
        if kind.__module__.startswith("torch.distributed.algorithms."):
            for name in vars(kind).get("__slots__", ()):
                if hasattr(state, name) and not isinstance(value := getattr(state, name), dist.ProcessGroup):
                    snapshot.callback(setattr, state, name, value)
                    setattr(state, name, copy.deepcopy(value))


def _before_first_replicated_forward(snapshot: Snapshot, original: Callable, state: Any) -> None:
    """It builds its wrapper now, and broadcasts the weights. The first real step has to do that again."""
    snapshot.keep_all(state, but=["_no_sync"])
    state._param_list = nn.ParameterList()
    original(state)
    snapshot.callback(state._ddp.reducer._remove_autograd_hooks)


HOOKS: Hooks = {
    (DistributedDataParallel, "_pre_forward"): _before_forward,
    (_ReplicateState, "lazy_init"): _before_first_replicated_forward,
}
