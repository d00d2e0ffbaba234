"""Keeps a dry step from changing what a DistributedDataParallel wrapper sends in its next real one.

The wrapper remembers whether to broadcast buffers, and its reducer plans new buckets after its first step and
broadcasts them in the second. A rank that took a dry step alone would be out of step with its peers.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._intercept.groups import is_default
from .world import World, current_world

_STEP_STATE = {
    "_has_rebuilt_buckets",
    "_static_graph_delay_allreduce_enqueued",
    "logger",
    "process_group",
    "reducer",
    "require_forward_param_sync",
}


@contextmanager
def preserving_wrappers(world: World) -> Iterator[None]:
    seen: set[nn.Module] = set()
    with ExitStack() as restore:

        def before_forward(module: nn.Module, args: Any) -> None:
            if (
                isinstance(module, DistributedDataParallel)
                and module not in seen
                and current_world() is world
            ):
                seen.add(module)
                restore.enter_context(_borrowed(module))

        with nn.modules.module.register_module_forward_pre_hook(before_forward):
            yield


@contextmanager
def _borrowed(wrapper: Any) -> Iterator[None]:
    state = {name: value for name, value in vars(wrapper).items() if name in _STEP_STATE}
    try:
        if is_default(wrapper.process_group):
            wrapper.process_group = dist.group.WORLD
        has_settled = wrapper._has_rebuilt_buckets and wrapper.process_group is state["process_group"]
        if "reducer" in state and not has_settled:
            _replace_reducer(wrapper)
        yield
    finally:
        if "reducer" in state and wrapper.reducer is not state["reducer"]:
            wrapper.reducer._remove_autograd_hooks()
        vars(wrapper).update(state)


def _replace_reducer(wrapper: Any) -> None:
    """Does what unpickling a wrapper does. The old reducer's hooks stay idle, as it sees no forward."""
    parameters, expect_sparse_gradient = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    wrapper._ddp_init_helper(parameters, expect_sparse_gradient, names, wrapper.static_graph)
    if wrapper.static_graph:
        wrapper._static_graph_delay_allreduce_enqueued = False
        wrapper.reducer._set_static_graph()
    for hook, hook_state in wrapper._comm_hooks:
        dist._register_comm_hook(wrapper.reducer, hook_state, hook)
