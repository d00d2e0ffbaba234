"""Who is tracing, which only the Python stack tells."""

import sys

from torch_ext._compat.jit import COUNTER_TRACE
from torch_ext._graphs.calls.callers import frames


def is_counting() -> bool:
    """Whether fvcore or mmengine is tracing: they call `_get_trace_graph`, and torch.jit.trace does not."""
    if not any(frame.f_code is COUNTER_TRACE for frame in frames()):
        return False
    # The TorchScript ONNX exporter calls it too, and would export a model with its collectives left out.
    if (onnx := sys.modules.get("torch.onnx")) and onnx.is_in_onnx_export():
        raise RuntimeError("myext: the model calls a collective, which cannot be exported to ONNX")
    return True
