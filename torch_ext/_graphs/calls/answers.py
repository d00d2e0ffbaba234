"""What each collective gives a rank whose peers all hold the same data as it does."""

import pickle
from collections.abc import Sequence
from types import FrameType

import torch
from torch import Tensor

from torch_ext._compat.tensors import has_values
from torch_ext._graphs.calls.call import Call
from torch_ext._graphs.calls.callers import object_collective


def answer(call: Call, size: int, rank: int) -> None:
    """Writes the result of `call` into its outputs, for `rank` in a group of `size`."""
    if "root" in call.form.fields and not 0 <= call.root < size:
        raise ValueError(
            f"myext: the root of {call.form.kind} is {call.root}, but its group has {size} ranks"
        )
    if "peer" in call.form.fields and not 0 <= call.peer < size:
        raise ValueError(
            f"myext: the peer of {call.form.kind} is {call.peer}, but its group has {size} ranks"
        )
    outputs, inputs, is_root = call.outputs, call.inputs, rank == call.root
    match call.form.name:
        case "all_reduce" | "all_reduce_coalesced":
            for tensor in outputs:
                _reduce(tensor, call, size)
        case "reduce" if is_root:
            _reduce(outputs[0], call, size)
        case "all_gather" | "all_gather_coalesced" | "gather" if outputs:
            _expect(call, "output tensors", len(outputs), size * len(inputs))
            for index, output in enumerate(outputs):
                _fill(output, inputs[index % len(inputs)])
        case "all_gather_single" | "all_gather_single_coalesced" | "gather_single" if (
            is_root or call.form.kind == "all_gather"
        ):
            for output, tensor in zip(outputs, inputs, strict=True):
                _expect(call, "output elements", output.numel(), size * tensor.numel())
                _fill(output, tensor)
        case "reduce_scatter":
            _expect(call, "input tensors", len(inputs), size)
            _fill(outputs[0], inputs[rank])
            _reduce(outputs[0], call, size)
        case "reduce_scatter_single" | "reduce_scatter_single_coalesced":
            for output, tensor in zip(outputs, inputs, strict=True):
                _expect(call, "input elements", tensor.numel(), size * output.numel())
                _fill(output, tensor.reshape(size, output.numel())[rank])
                _reduce(output, call, size)
        case "scatter" if is_root:
            _expect(call, "input tensors", len(inputs), size)
            _fill(outputs[0], inputs[rank])
        case "all_to_all":
            _expect(call, "input tensors", len(inputs), size)
            _expect(call, "output tensors", len(outputs), size)
            for output in outputs:
                _fill(output, inputs[rank])
        case "all_to_all_single":
            own = _split(call, inputs[0], call.input_splits, size)[rank].clone()
            for output in _split(call, outputs[0], call.output_splits, size):
                _fill(output, own)
        case "broadcast" | "scatter" | "recv" | "recv_any_source" if not is_root or call.form.kind == "recv":
            if frame := object_collective():
                _receive_own_objects(call, frame)
            elif call.form.kind != "broadcast":
                outputs[0].zero_()


def _expect(call: Call, what: str, found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(f"myext: {call.form.name} needs {expected} {what} in this group, but got {found}")


def _split(call: Call, tensor: Tensor, splits: Sequence[int], size: int) -> Sequence[Tensor]:
    splits = splits or [len(tensor) // size] * size
    _expect(call, "split sizes", len(splits), size)
    _expect(call, "rows", len(tensor), sum(splits))
    return tensor.split(list(splits))


def _fill(output: Tensor, source: Tensor) -> None:
    """Copies `source`, repeated or cut to the size of `output`."""
    if not has_values(output):
        return
    if source.numel() == 0:
        output.zero_()
    elif source.numel() == output.numel():
        output.copy_(source.reshape(output.shape))
    else:
        repeats = -(-output.numel() // source.numel())
        output.copy_(source.flatten().repeat(repeats)[: output.numel()].view(output.shape))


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
