"""What only the Python stack can tell about a collective: the dispatcher's arguments do not say."""

import sys
from collections.abc import Iterator
from types import FrameType

import torch
import torch.distributed as dist

ONNX_REFUSAL = (
    "myext: the model calls a collective, which cannot be exported to ONNX. Export the parts between its "
    "collectives, or keep the calls with torch.export"
)
TENSOR_FORM_OF = {
    "all_gather_object": "all_gather",
    "broadcast_object_list": "broadcast",
    "gather_object": "gather",
    "recv_object_list": "recv",
    "scatter_object_list": "scatter",
    "send_object_list": "send",
}


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def object_collective() -> FrameType | None:
    """The frame of the object collective that is running, if one is."""
    for frame in frames():
        if frame.f_code.co_name in TENSOR_FORM_OF and _module_of(frame) == dist.distributed_c10d.__name__:
            return frame
    return None


def why_objects_are_refused(name: str) -> str:
    return (
        f"myext: dist.{name} cannot be traced: every replay would return the objects of this call. "
        f"Put the data in a tensor and use dist.{TENSOR_FORM_OF[name]}, or call it outside the traced code"
    )


def refuse_object_collective() -> None:
    if frame := object_collective():
        raise RuntimeError(why_objects_are_refused(frame.f_code.co_name))


def premul_factor() -> float | torch.Tensor:
    """The factor of the PREMUL_SUM being dispatched. The boxed ReduceOp hides it, so ask the caller."""
    for frame in frames():
        values = [
            getattr(value, "reduceOp", None) if type(value).__module__ == dist.ReduceOp.__module__ else value
            for value in frame.f_locals.values()
        ]
        factors = {
            op.__getstate__()[1]  # type: ignore[index]
            for op in values
            if type(op) is dist.ReduceOp and op.op.name == "PREMUL_SUM"  # type: ignore[attr-defined]
        }
        if len(factors) == 1:
            return factors.pop()
        if factors or not _module_of(frame).startswith(("torch.", "torch_ext.")):
            break
    raise RuntimeError(
        "myext: cannot tell the factor of this PREMUL_SUM. "
        "Pass it to a torch.distributed function such as dist.all_reduce, not to a method of the group"
    )
