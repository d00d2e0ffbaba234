"""What each collective gives a rank whose peers all hold the same data as it does."""

import pickle
from types import FrameType

import torch
from torch import Tensor

from torch_ext._compat.tensors import has_values
from torch_ext._graphs.calls.call import Call
from torch_ext._graphs.calls.callers import object_collective
from torch_ext._graphs.calls.flows import flow_of


def answer(call: Call, size: int, rank: int) -> None:
    """Writes the result of `call` into its outputs, for `rank` in a group of `size`."""
    flow = flow_of(call, size, rank)
    if flow.takes is None:
        return
    if flow.gives is None:
        if frame := object_collective():
            _receive_own_objects(call, frame)
        elif call.form.kind != "broadcast":
            call.outputs[0].zero_()
        return
    given = flow.gives.parts(rank)  # So every peer gives it the same.
    for at, output in enumerate(call.outputs):
        if not call.form.is_in_place and has_values(output):
            members, index = flow.takes.owners(at)
            part = given[index]
            source = call.inputs[part.tensor].flatten()[part.start : part.stop]
            members = members[:1] if flow.takes.division == "whole" else members
            pieces = [_fitted(source, flow.takes.parts(member)[index].length) for member in members]
            output.copy_(torch.cat(pieces).view(output.shape))
        if flow.reduces:
            _reduce(output, call, size)


def _fitted(source: Tensor, length: int) -> Tensor:
    """`source`, repeated or cut to that length."""
    if len(source) == length:
        return source
    return source.repeat(-(-length // len(source)))[:length] if len(source) else source.new_zeros(length)


def _reduce(tensor: Tensor, call: Call, size: int) -> None:
    """Reduces `size` copies of `tensor` into it. AVG, MIN, MAX, BAND and BOR leave it as it is."""
    if call.reduce_op == "BXOR" and size % 2 == 0:
        tensor.zero_()
    if tensor.dtype == torch.bool or not has_values(tensor):
        return
    # ATen has no arithmetic on 8-bit floats.
    wide = tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
    if call.factor is not None:
        wide.mul_(call.factor.reshape(()))
    if call.reduce_op in ("SUM", "PREMUL_SUM"):
        wide.mul_(size)
    elif call.reduce_op == "PRODUCT":
        wide.pow_(size)
    if wide is not tensor:
        tensor.copy_(wide)


def _receive_own_objects(call: Call, frame: FrameType) -> None:
    """Sends a receiver the objects that it already holds: zeros would not unpickle."""
    objects = frame.f_locals.get("object_list") or frame.f_locals["scatter_object_output_list"][:1]
    pickles = [pickle.dumps(item) for item in objects]
    output = call.outputs[0]
    if output.dtype == torch.uint8:
        output.copy_(torch.frombuffer(bytearray(b"".join(pickles)), dtype=torch.uint8))
    else:
        output.copy_(torch.tensor([len(data) for data in pickles], device="cpu"))
