"""torch's functional collectives."""

from collections.abc import Iterator

import torch
from torch._ops import OpOverload

MODULE = "torch.distributed._functional_collectives"
NAMESPACE = "_c10d_functional"
WAIT_TENSOR = torch.ops._c10d_functional.wait_tensor.default
# Defined only once the module is imported.
WRAP_TENSOR = "_c10d_functional::_wrap_tensor_autograd"


def _find_ops() -> Iterator[OpOverload]:
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, short_name = name.partition("::")
        if namespace in (NAMESPACE, "_c10d_functional_autograd", "_dtensor") and "." not in short_name:
            op = getattr(getattr(torch.ops, namespace), short_name).default
            if any(argument.name == "group_name" for argument in op._schema.arguments):
                yield op


FUNCTIONAL_OPS = frozenset(_find_ops())
