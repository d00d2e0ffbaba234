"""Who is tracing, and whether the call can be traced: only the Python stack tells."""

import sys

from .._compat.jit import COUNTER_TRACE
from .._intercept.callers import TENSOR_FORM_OF, frames, object_collective


def is_counting() -> bool:
    """Whether fvcore or mmengine is tracing: they call `_get_trace_graph`, and torch.jit.trace does not."""
    if not any(frame.f_code is COUNTER_TRACE for frame in frames()):
        return False
    # The TorchScript ONNX exporter calls it too, and would export a model with its collectives left out.
    if (onnx := sys.modules.get("torch.onnx")) and onnx.is_in_onnx_export():
        raise RuntimeError("myext: the model calls a collective, which cannot be exported to ONNX")
    return True


def refuse_object_collective() -> None:
    if frame := object_collective():
        name = frame.f_code.co_name
        raise RuntimeError(
            f"myext: dist.{name} cannot be traced: every replay would return the objects of this call. "
            f"Put the data in a tensor and use dist.{TENSOR_FORM_OF[name]}, "
            "or call it outside the traced code"
        )
