"""`fully_shard`.

It keeps the root's gathered weights after a forward pass, and prefetches in the order of the passes that it
has seen. So a dry pass would leave wrong weights behind, and make this rank gather when its peers do not.
"""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed import device_mesh
from torch.distributed._composable_state import _get_module_state
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group, _fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from torch_ext._compat.patch import Hooks
from torch_ext._costs.pretend.snapshot import Snapshot, require_same_size

# Settings are left out, so that what the user sets inside a dry run stays set.
_OF_STATE = ("_training_state", "_is_root", "_state_ctx", "_comm_ctx", "_device", "_device_handle")
_OF_GROUP = (
    *("_training_state", "_sharded_state", "_post_forward_indices", "comm_ctx", "device", "device_handle"),
    *("_all_gather_result", "_partial_reduce_output", "_all_reduce_state"),
    *("_post_reduce_event", "_reshard_after_forward_event", "_module_fqn", "_reset_sharded_params"),
)
_OF_PARAMETER = (
    *("sharded_state", "_unsharded_param", "all_gather_outputs", "_unsharded_inner_tensors", "device"),
    *("_sharded_post_forward_param", "_sharded_post_forward_param_data", "unsharded_accumulated_grad"),
)


class _MetaStream(torch.cpu.Stream):
    def record_event(self) -> Any:
        return torch.cpu.Event()


_META = torch.device("meta")
_META_HANDLE = SimpleNamespace(**vars(torch.cpu) | {"Stream": _MetaStream})  # What torch.cuda is to a GPU.


def _before_pass(snapshot: Snapshot, original: Callable, state: Any, *args: Any) -> Any:
    if state not in snapshot:
        # The hook that called has just marked the pass as begun.
        begun, state._training_state = state._training_state, TrainingState.IDLE
        inner = (_get_module_state(module) for root in state._modules for module in root.modules())
        _save_states(
            snapshot, [*state._state_ctx.all_states, *(s for s in inner if isinstance(s, FSDPState))]
        )
        state._training_state = begun
    return original(state, *args)


def _before_explicit_unshard(snapshot: Snapshot, original: Callable, group: Any) -> None:
    if group not in snapshot:
        _check_sizes([group])
        _save_group(snapshot, group)
    original(group)


def _check_sizes(groups: Iterable[Any]) -> None:
    for group in groups:
        if hasattr(mesh := group.mesh_info, "shard_process_group"):
            require_same_size(mesh.shard_mesh_size, mesh.shard_process_group.size())


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11


def _save_states(snapshot: Snapshot, states: list[Any]) -> None:
    groups = [group for state in states for group in _groups_of(state)]
    _check_sizes(groups)
    for state in filter(snapshot.is_new, states):
        snapshot.keep(state, _OF_STATE)
        snapshot.callback(state._modules_to_run_forward.clear)
        if snapshot.is_new(state._state_ctx):
            snapshot.keep_all(state._state_ctx, but=["is_last_backward"])
            snapshot.keep_all(state._comm_ctx)
        for group in _groups_of(state):
            if state._is_root is None:  # The first pass decides whether the group reshards after forward.
                snapshot.keep(group, ["post_forward_mesh_info"])
            _save_group(snapshot, group)
    if any(group.device.type == "meta" for group in groups):
        for state in states:
            state._device, state._device_handle = _META, _META_HANDLE


def _save_group(snapshot: Snapshot, group: Any) -> None:
    if not snapshot.is_new(group):
        return
    snapshot.callback(_drop_stale_weights, group, _versions(group))
    snapshot.keep(group, _OF_GROUP)
    group._partial_reduce_output = None
    for parameter in group.fsdp_params:
        _save_parameter(snapshot, parameter)
        if parameter.sharded_param.is_meta:
            parameter.device = group.device = _META
            group.device_handle = _META_HANDLE


def _save_parameter(snapshot: Snapshot, parameter: Any) -> None:
    info = parameter._module_info
    if parameter.sharded_state.name == "SHARDED":
        snapshot.callback(lambda: parameter._setattr_on_modules(parameter.sharded_param))
    else:
        snapshot.callback(parameter._setattr_on_modules, getattr(info.module, info.param_name))
        # The module will list its gathered weights again, so its zero_grad would miss a pretend gradient.
        shard = parameter.sharded_param
        snapshot.callback(_take_back_gradient, shard, shard.grad)
        shard.grad = None if shard.grad is None else shard.grad.clone()
    snapshot.keep(parameter, _OF_PARAMETER)
    for tensor in (*parameter.all_gather_outputs, *parameter._unsharded_inner_tensors):
        snapshot.keep_memory(tensor)
    # Gradients that wait to be reduced are out of the user's reach: zero_grad would not clear pretend ones.
    if "unsharded_accumulated_grad" in vars(parameter):  # Newer releases keep them on the parameter below.
        parameter.unsharded_accumulated_grad = None
    if hasattr(parameter, "_unsharded_param"):
        snapshot.callback(setattr, parameter._unsharded_param, "grad", parameter._unsharded_param.grad)
        parameter._unsharded_param.grad = None


def _take_back_gradient(shard: torch.Tensor, gradient: torch.Tensor | None) -> None:
    if shard.grad is not None:
        shard.grad = gradient


def _versions(group: Any) -> list[int]:
    return [parameter.sharded_param._version for parameter in group.fsdp_params]


def _drop_stale_weights(group: Any, versions: list[int]) -> None:
    """An optimizer has stepped inside the dry run, so the weights that were gathered before it are old."""
    if _versions(group) != versions:
        group._to_sharded()


def hidden_tensors(module: Any) -> list[torch.Tensor]:
    """The shards, which the module does not list while its weights are gathered."""
    state = _get_module_state(module)
    groups = _groups_of(state) if isinstance(state, FSDPState) else []
    return [parameter.sharded_param for group in groups for parameter in group.fsdp_params]


def _device_handle(snapshot: Snapshot, original: Callable, device_type: str = "cuda") -> Any:
    return _META_HANDLE if device_type == "meta" else original(device_type)


def _device_of_mesh(snapshot: Snapshot, original: Callable, mesh: Any) -> torch.device:
    return _META if mesh.device_type == "meta" else original(mesh)


def _record_stream(snapshot: Snapshot, original: Callable, gradient: torch.Tensor, stream: Any) -> None:
    """Newer releases take every tensor that is not on the CPU for one with a stream."""
    if not gradient.is_meta:
        original(gradient, stream)


HOOKS: Hooks = {
    (FSDPState, "_root_pre_forward"): _before_pass,
    (FSDPState, "_register_root_post_backward_final_callback"): _before_pass,
    (FSDPParamGroup, "lazy_init"): _before_explicit_unshard,
}
PRETENCES: Hooks = {
    (FSDPParamGroup, "_validate_no_meta_params"): lambda *_: None,
    (_fully_shard, "_get_device_from_mesh"): _device_of_mesh,
    (device_mesh, "_get_device_handle"): _device_handle,
    (_fsdp_collectives, "_get_device_handle"): _device_handle,
    (_fsdp_param_group, "_get_device_handle"): _device_handle,
}
if hasattr(_fsdp_collectives, "record_grad_output_stream"):
    PRETENCES[_fsdp_collectives, "record_grad_output_stream"] = _record_stream
