"""TorchScript's tracer and its graphs. The stubs of torch._C leave most of it out."""

from typing import Any

import torch
from torch._C import ListType, Node, Value
from torch.jit._trace import ONNXTracedModule

__all__ = ["ListType", "Node", "Value"]

COUNTER_TRACE = ONNXTracedModule.forward.__code__
"""On the stack under `_get_trace_graph`, which fvcore and mmengine call and torch.jit.trace does not."""

is_tracing = torch._C._is_tracing
tracing_state: Any = torch._C._get_tracing_state
set_tracing_state: Any = torch._C._set_tracing_state  # type: ignore[attr-defined]
value_trace: Any = torch._C._get_value_trace  # type: ignore[attr-defined]
set_value_trace: Any = torch._C._set_value_trace  # type: ignore[attr-defined]
