"""Where a module keeps its state."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """Its attributes, parameters and buffers. A TorchScript module keeps the last two elsewhere."""
    return [table for table in (vars(module), module._parameters, module._buffers) if isinstance(table, dict)]


def hides_its_ops(module: nn.Module) -> bool:
    """torch.jit.optimize_for_inference makes convolutions that bypass the dispatcher."""
    if not isinstance(module, torch.jit.ScriptModule):
        return False
    script: Any = module._c
    graphs = (script._get_method(name).graph for name in script._method_names())
    return any(graph.findAllNodes("prim::mkldnn_convolution") for graph in graphs)


def script_attributes(module: nn.Module) -> Iterator[tuple[Callable[[Any], None], Any]]:
    """The setter and the value of each attribute that TorchScript keeps for `module`."""
    if isinstance(module, torch.jit.ScriptModule):
        script: Any = module._c
        for name, value in torch._C._jit_debug_module_iterators(script)["named_attributes"]:  # type: ignore[attr-defined]
            if not isinstance(value, torch.ScriptObject):
                yield functools.partial(script.setattr, name), value
