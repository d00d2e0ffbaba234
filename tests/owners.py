"""The classes of torch whose private attributes each module reads from a value, for test_compat.py."""

OWNERS = {
    "": ("torch.Tensor", "torch.UntypedStorage", "torch.nn.Module", "torch.distributed.ProcessGroup"),
}
# For a name that only some versions of torch have, whether this one must.
OF_OTHER_VERSIONS = {}
