"""Each way in which Python reads a tensor. It gets the value if the plan knows it, or else a guess."""

import itertools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat.dispatch import outside_all_modes
from torch_ext._compat.patch import Hooks
from torch_ext._compat.tensors import is_wrapper
from torch_ext._costs.plan import patching
from torch_ext._costs.plan.gpu import device
from torch_ext._costs.plan.guesses import Guess, ValueNeeded, as_guesses, guessed_counts, is_formatting
from torch_ext._costs.plan.rank import Rank, active_rank
from torch_ext._costs.pretend.fakes import FakeTensor
from torch_ext._graphs.calls.callers import frames

_NO_MEMORY, _ADDRESS_BITS = 1 << 62, 38


def _plain(tensor: Any) -> Tensor:
    """A DTensor's shard, or the result of a functional collective once it has arrived."""
    while is_wrapper(type(tensor)):
        tensor = (
            tensor.wait() if hasattr(tensor, "wait") else getattr(tensor, tensor.__tensor_flatten__()[0][0])
        )
    return tensor


def _read(rank: Rank, tensor: Tensor, *, may_guess: bool = True) -> tuple[Tensor | None, bool]:
    """A real tensor, and whether it is a guess."""
    tensor = _plain(tensor)
    with outside_all_modes():
        if rank.tensors.is_as_it_was(tensor) or tensor.is_meta:
            return tensor, False
        fake = rank.tensors.adopt(tensor, None)
        rank.calls.settle(rank.memory.blocks_of([fake]))
        value = rank.tensors.read(rank.tensors.lazy(fake), is_loading=rank.thread.is_loading)
        if value is not None or not may_guess:
            return value, False
        return torch.full((), rank.tensors.guess(fake), dtype=fake.dtype).expand(fake.shape), True


def _numbers(name: str) -> Callable[..., Any]:
    def read(rank: Rank, original: Callable, tensor: Tensor) -> Any:
        if name == "item" and is_wrapper(type(tensor)) and not hasattr(tensor, "wait"):
            try:
                original(tensor)  # A DTensor may communicate.
            except ValueNeeded:
                rank.tensors.refusal = None
        value, is_guess = _read(rank, tensor)
        with outside_all_modes():
            numbers = getattr(value, name)()
        return as_guesses(numbers) if is_guess else numbers

    return read


def _float(rank: Rank, original: Callable, tensor: Tensor) -> float:
    return float(tensor.item()) if tensor.numel() == 1 else original(tensor)


def _int(rank: Rank, original: Callable, tensor: Tensor) -> int:
    if tensor.numel() != 1 or not isinstance(number := tensor.item(), Guess):
        return original(tensor)
    if is_formatting(sys._getframe(2)):
        return math.trunc(number.real)
    raise rank.tensors.refuse("it takes one as an int")


def _numpy(rank: Rank, original: Callable, tensor: Tensor, *, force: bool = False) -> Any:
    if not force and tensor.is_cuda:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu() first.")
    value, is_guess = _read(rank, tensor)
    assert value is not None
    with outside_all_modes():
        if value is tensor:
            return value.numpy(force=force)
        copy = value.clone(memory_format=torch.contiguous_format)
        block = rank.memory.find(tensor)
        if block and not is_guess and tensor.is_contiguous() and tensor.nbytes == block.nbytes:
            block.contents, block.source = None, copy.untyped_storage  # NumPy may write it.
        array = copy.numpy()
    return array.view(guessed_counts()) if is_guess and array.dtype.kind in "iu" else array


def _format(rank: Rank, original: Callable, tensor: Tensor, spec: str) -> str:
    return format(tensor.item(), spec) if tensor.dim() == 0 else object.__format__(tensor, spec)


def _repr(rank: Rank, original: Callable, tensor: Tensor, **options: Any) -> str:
    value, _ = _read(rank, tensor)
    with outside_all_modes():
        return repr(value)


def _pickle(rank: Rank, original: Callable, tensor: Tensor, protocol: int) -> Any:
    if is_wrapper(type(tensor)) or rank.tensors.is_as_it_was(tensor):
        return original(tensor, protocol)
    if tensor.is_meta:
        return restore_meta, (tuple(tensor.shape), tensor.dtype)
    value, _ = _read(rank, tensor, may_guess=False)
    with outside_all_modes():
        value = value if value is None else value.clone()
    return restore, (value, tuple(tensor.shape), tensor.dtype, device.is_on_gpu(tensor))


def restore_meta(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with outside_all_modes():
        return torch.empty(shape, dtype=dtype, device="meta")


def restore(value: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, is_on_gpu: bool) -> Tensor:
    """Outside the plan, as in a loader's worker that is not forked, only a tensor with values comes back."""
    if (rank := active_rank()) is None:
        if value is None:
            raise RuntimeError("myext: this tensor was saved by a plan, and has no values")
        return value
    if value is not None:
        return value.cuda() if is_on_gpu else value
    with outside_all_modes():
        return rank.tensors.empty(
            shape, dtype, device.GPU if is_on_gpu else torch.device("cpu"), rank.current_compute()
        )


def _address(rank: Rank, original: Callable, storage: torch.UntypedStorage) -> int:
    """Libraries tell tensors apart by it. No memory lies at these."""
    block = rank.memory.of_storage(storage)
    return _NO_MEMORY + (block.number << _ADDRESS_BITS) if block else original(storage)


def _data_pointer(rank: Rank, original: Callable, tensor: Tensor) -> int:
    if any(frame.f_code.co_name == "__deepcopy__" for frame in itertools.islice(frames(), 6)):
        return 0  # It then clones the tensor, rather than its storage.
    return tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize


def install() -> None:
    hooks: Hooks = {
        (Tensor, "item"): _numbers("item"),
        (Tensor, "tolist"): _numbers("tolist"),
        (Tensor, "numpy"): _numpy,
        (Tensor, "__float__"): _float,
        (Tensor, "__int__"): _int,
        (Tensor, "__format__"): _format,
        (Tensor, "__reduce_ex__"): _pickle,
        (FakeTensor, "tolist"): _numbers("tolist"),
        (FakeTensor, "__repr__"): _repr,
        (FakeTensor, "data_ptr"): _data_pointer,
        (torch.UntypedStorage, "data_ptr"): _address,
    }
    patching.wrap(hooks, active_rank)
    torch.serialization.add_safe_globals([restore, restore_meta])
