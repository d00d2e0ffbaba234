"""What we patch in torch, when and why. `doctor` and the manual show this table, and a test keeps it true."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from torch_ext._compat.patch import Patch


class Row(NamedTuple):
    when: str
    what: str
    why: str
    names: str
    """Patterns for the last word of an owner's name and its attribute, with spaces between them.

    There are none for processes that run only our code."""

    def covers(self, patch: Patch) -> bool:
        name = f"{patch.owner.__name__.rpartition('.')[2]}.{patch.name}"
        return any(fnmatchcase(name, pattern) for pattern in self.names.split())


TABLE = (
    Row(
        "From `import torch`",
        "The maker of groups, the table of plug-ins",
        "Only they see a group before its backend is chosen, as `MYEXT_REPLACE` and `cpu:myext` need",
        "distributed_c10d._new_process_group_helper Backend._plugins",
    ),
    Row(
        "From the first group",
        "`Future.then`, `add_done_callback` and `wait`",
        "Callbacks keep one order on all ranks",
        "Future.then Future.add_done_callback Future.wait",
    ),
    Row(
        "From the first group",
        "The backend's name as `ShardedTensor` and ignite see it",
        "Under a name that they do not know, the one asks for a GPU and the other skips DDP",
        "ProcessGroup._get_backend_name _NativeDistModel.backend",
    ),
    Row(
        "From the first `shrink_group`",
        "Its last step",
        "It takes the new backend for gloo or NCCL",
        "distributed_c10d._finalize_shrunk_group",
    ),
    Row(
        "From the first replaced gloo group",
        "DDP's logger",
        "It would cast the backend to gloo's class",
        "Logger.set_construction_data_and_log",
    ),
    Row(
        "From the first group, for one call",
        "The start of a trace or a compile",
        "To load that tool's adapter",
        "_trace._create_interpreter_name_lookup_fn PythonKeyTracer.__init__ OutputGraph.__init__ "
        "ONNXTracedModule.__init__",
    ),
    Row(
        "From the first `torch.jit.trace`",
        "Batches, `torch.distributed.nn.functional`",
        "They bypass the dispatcher",
        "ProcessGroup._*_coalescing _[ABGRS]*.apply _functional_collectives._maybe_view_chunk_cat",
    ),
    Row(
        "From the first count by fvcore or mmengine",
        "The module that they trace",
        "To take pretend data back out of the model",
        "ONNXTracedModule.forward",
    ),
    Row(
        "From the first `make_fx`, export or compile",
        "Their tracers, fake tensors, the ONNX exporter",
        "To capture collectives, and never take their results for constants",
        "proxy_tensor.dispatch_trace FakeTensorMode._dispatch_impl *Handler._override _core.export "
        "VariableBuilder._wrap *Variable.*getattr* OutputGraph.compile_subgraph",
    ),
    Row(
        "From the first captured collective",
        "Five passes of AOTAutograd and inductor",
        "They would merge, repeat or reorder calls",
        "partitioners.* FakifiedOutWrapper.post_compile compile_fx.post_grad_passes comms.decide_*",
    ),
    Row(
        "During a capture",
        "The methods of groups and works; `Function.apply` under `inline_functions`",
        "To record a call in place of making it",
        "ProcessGroup.* Work.* distributed_c10d.* proxy_tensor.proxy_call *Function.apply",
    ),
    Row(
        "During a dry run or a count",
        "The table of groups; DDP, FSDP, pipelines and `torch.compile`",
        "To show one thread a pretend job, and leave the real one as it was",
        "distributed_c10d.* ProcessGroup.* Backend.supports_coalescing DistributedDataParallel.* _Replicate* "
        "_runtime_utils.* _unshard_param_utils.* FSDP* _fsdp_* _fully_shard.* device_mesh.* *Pipeline* "
        "random.fork_rng eval_frame._stance CondOp.* HigherOrderOperator.dispatch flex_attention.* "
        "_trace._export exported_program.*",
    ),
    Row(
        "During `analyze` or a count by `torch_ext.flops`",
        "The attributes of `autograd.Function` classes",
        "To see each `forward`, which may have a handle",
        "FunctionMeta.__getattribute__",
    ),
    Row(
        "In a plan's own processes",
        "`torch.cuda`, tensors, loaders, checkpoints and files",
        "To pretend a GPU, and overwrite nothing",
        "",
    ),
)
