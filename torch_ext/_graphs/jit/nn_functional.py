"""The autograd.Functions behind torch.distributed.nn.functional."""

NN_FUNCTIONAL = "torch.distributed.nn.functional"
# What a saved `myext::differentiable` calls each Function of that module, and which argument it writes to.
NN_FUNCTIONS = {
    "nn.all_gather": ("_AllGather", None),
    "nn.all_gather_single": ("_AllGatherBase", 0),
    "nn.all_reduce": ("_AllReduce", None),
    "nn.all_to_all": ("_AlltoAll", 1),
    "nn.all_to_all_single": ("_AlltoAllSingle", 1),
    "nn.broadcast": ("_Broadcast", None),
    "nn.gather": ("_Gather", None),
    "nn.reduce": ("_Reduce", None),
    "nn.reduce_scatter": ("_Reduce_Scatter", 2),
    "nn.scatter": ("_Scatter", None),
}
