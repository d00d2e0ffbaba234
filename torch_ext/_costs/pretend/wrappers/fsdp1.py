"""FullyShardedDataParallel. It takes a flat parameter for gathered until its memory is freed."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    _runtime_utils,
    _traversal_utils,
    _unshard_param_utils,
)

from torch_ext._compat.patch import Hooks
from torch_ext._costs.pretend.snapshot import Snapshot, require_same_size

_OF_STATE = ("training_state", "_is_root", "_post_backward_callback_queued", "_exec_order_data")
_GATHERED = ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard")


def _before_use(snapshot: Snapshot, original: Callable, state: Any, *args: Any) -> Any:
    if state not in snapshot:
        states: list[Any] = _traversal_utils._get_fsdp_states(state)
        # Those beside it too, which it may prefetch.
        handles = [*(each._handle for each in states if each._handle), *state._exec_order_data.all_handles]
        for handle in handles:
            if handle.uses_sharded_strategy:
                require_same_size(handle.world_size, handle.process_group.size())
        for each in filter(snapshot.is_new, states):
            snapshot.keep(each, _OF_STATE)
            if snapshot.is_new(each._exec_order_data):
                snapshot.keep_all(each._exec_order_data)
        for handle in filter(snapshot.is_new, handles):
            _save_handle(snapshot, handle)
    return original(state, *args)


def _save_handle(snapshot: Snapshot, handle: Any) -> None:
    flat = handle.flat_param
    snapshot.keep_all(handle)
    snapshot.keep(flat, [*_GATHERED, "_tensors", "_post_backward_called"])
    for name in _GATHERED:
        if hasattr(flat, name):
            snapshot.keep_memory(getattr(flat, name))
    for parameter in (flat, *(flat._params or ()), *(flat._shared_params or ())):
        snapshot.callback(setattr, parameter, "data", parameter.data)
    for name, module, *_ in (*flat._param_infos, *flat._shared_param_infos):
        snapshot.keep(module, [name, "_parameters"])
    _save_backward_hook(snapshot, handle, flat)


def _save_backward_hook(snapshot: Snapshot, handle: Any, flat: Any) -> None:
    """A forward pass adds the hook that reduces the gradient unless it is there, and backward removes it."""

    def remove_added_hook() -> None:
        if hasattr(flat, "_post_backward_hook_state"):
            flat._post_backward_hook_state[-1].remove()

    snapshot.keep(flat, ["_post_backward_hook_state"])
    snapshot.callback(remove_added_hook)
    # A real backward pass may still need the one that is there. It serves dry passes too, unless a change of
    # dtype or device has given the parameter a new autograd node.
    pending = vars(flat).pop("_post_backward_hook_state", None)
    if pending and not handle._uses_param_mixed_precision and not handle._offload_params:
        flat._post_backward_hook_state = (*pending[:-1], SimpleNamespace(remove=lambda: None))


def hidden_tensors(snapshot: Snapshot, module: Any) -> list[Tensor]:
    """Those that a backward pass writes though the module does not list them. Keeps its notes on them."""
    if not isinstance(module, FullyShardedDataParallel) or not module._handle:
        return []
    flat: Any = module._handle.flat_param
    snapshot.keep(flat, ["_saved_grad_shard", "_is_grad_none_mask"])
    tensors = [flat, getattr(flat, "_saved_grad_shard", None), *(flat._params or ())]
    return [tensor for tensor in tensors if tensor is not None]


HOOKS: Hooks = {
    (_runtime_utils, "_lazy_init"): _before_use,
    (_runtime_utils, "_register_post_backward_final_callback"): _before_use,
    (_unshard_param_utils, "_validate_unshard_params_args"): _before_use,
}
