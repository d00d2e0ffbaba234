"""For test_compat.py: the classes of torch whose private attributes each module reads from a value."""

import torch.distributed as dist

_FSDP1, _FSDP2 = "torch.distributed.fsdp", "torch.distributed.fsdp._fully_shard"
_PIPELINING = "torch.distributed.pipelining"
_SCRIPT = ("torch.jit._script.RecursiveScriptModule", "torch.ScriptModule")
_OF_THE_PIPELINES_VOTE = (
    "InferenceMode",
    "_StageBackwardMeta",
    "_StageForwardMeta",
    "_inference_mode",
    "_resolve_peer_global_rank",
    "_stage_meta",
    "_user_meta",
)

OWNERS = {
    "": (
        "torch.Tensor",
        "torch.UntypedStorage",
        "torch._ops.OpOverload",
        "torch._C._distributed_c10d.Backend.Options",
        "torch.distributed.ProcessGroup",
        "torch.distributed.Reducer",
        "torch.nn.Module",
    ),
    "_backend/network/gloo.py": (
        "torch.distributed.ProcessGroupGloo",
        "torch.distributed.ProcessGroupGloo._Options",
    ),
    "_costs/plan/scopes.py": ("torch.autograd.graph.Node",),
    "_costs/analyze/forward.py": _SCRIPT,
    "_costs/plan/data.py": ("torch.TypedStorage",),
    "_costs/plan/gpu/kernels.py": ("torch.ops.aten",),
    "_costs/plan/gpu/runtime.py": ("torch.optim.optimizer", "torch.utils._foreach_utils"),
    "_costs/plan/tensors.py": ("torch.ops.aten",),
    "_costs/pretend/state.py": _SCRIPT,
    "_costs/pretend/tables.py": ("torch._C._distributed_c10d.FakeProcessGroup",),
    "_costs/pretend/wrappers/ddp.py": (
        "torch.nn.parallel.DistributedDataParallel",
        "torch.distributed._composable.replicate._ReplicateState",
    ),
    "_costs/pretend/wrappers/fsdp1.py": (
        f"{_FSDP1}._common_utils._FSDPState",
        f"{_FSDP1}._init_utils._init_core_state",
        f"{_FSDP1}.FullyShardedDataParallel",
        f"{_FSDP1}._flat_param.FlatParamHandle",
        f"{_FSDP1}._flat_param.FlatParameter",
    ),
    "_costs/pretend/wrappers/fsdp2.py": (
        f"{_FSDP2}._fsdp_state.FSDPState",
        f"{_FSDP2}._fsdp_param_group.FSDPParamGroup",
        f"{_FSDP2}._fsdp_param.FSDPParam",
    ),
    "_costs/pretend/wrappers/pipelining.py": (
        f"{_PIPELINING}.PipelineStage",
        f"{_PIPELINING}.schedules.PipelineScheduleSingle",
        f"{_PIPELINING}.schedules.PipelineScheduleMulti",
    ),
    "_graphs/jit/graph.py": ("torch._C",),
}
# For a name that only some releases or builds of torch have, whether this one must.
OF_OTHER_VERSIONS = {
    "ProcessGroupNCCL": lambda version: dist.is_nccl_available(),
    "_fsdp_param_group": lambda version: version < (2, 12),
    "_fsdp_param_groups": lambda version: version >= (2, 12),
    **dict.fromkeys(_OF_THE_PIPELINES_VOTE, lambda version: version >= (2, 12)),
    **dict.fromkeys(
        ("_warmup_backward_result", "_warmup_forward_vote"), lambda version: (2, 12) <= version < (2, 15)
    ),
    "_parent_group": lambda version: version >= (2, 15),
}
