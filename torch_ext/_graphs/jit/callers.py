"""Who is tracing, which only the Python stack tells."""

import inspect
import sys

from torch.jit._trace import ONNXTracedModule

from torch_ext._graphs.calls.callers import ONNX_REFUSAL, frames
from torch_ext._graphs.calls.local import COMMUNICATE, is_answering_locally


def is_counting() -> bool:
    """Whether fvcore or mmengine is tracing: they call `_get_trace_graph`, and torch.jit.trace does not."""
    code = inspect.unwrap(ONNXTracedModule.forward).__code__
    if not any(frame.f_code is code for frame in frames()):
        return False
    # The TorchScript ONNX exporter calls it too, and would export a model with its collectives left out.
    if (onnx := sys.modules.get("torch.onnx")) and onnx.is_in_onnx_export():
        raise RuntimeError(ONNX_REFUSAL)
    return True


def must_not_communicate() -> bool:
    """Whether a counter is tracing, and nothing yet keeps its collectives from the backend."""
    return is_counting() and not COMMUNICATE.get() and not is_answering_locally()
