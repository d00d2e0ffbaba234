"""Tensors on "cuda".

Autograd would ask a tensor on "cuda" for the device's streams, and abort where there are none. So in C++
these tensors are on a CPU with an index of its own, which torch carries through every op as it would a GPU's.
Only Python is told that they are on "cuda".
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

from torch_ext._compat.modes import is_faking
from torch_ext._costs.plan import patching
from torch_ext._costs.pretend.fakes import FakeTensor

GPU = torch.device("cpu", 100)

_real_device, _real_data = torch._C.TensorBase.device, torch._C.TensorBase.data
_fake_device = FakeTensor.device


class Current:
    """A rank has one GPU, by whichever index it names it."""

    index: int | None = None


def cuda() -> torch.device:
    return torch.device("cuda", Current.index or 0)


def is_in_program() -> bool:
    """False in the plan's own code, which runs with the rank's mode off the stack, and in a tracer's."""
    return torch._C._len_torch_dispatch_stack() > 0 and not is_faking()


def device_of(tensor: Tensor) -> torch.device:
    """As C++ sees it."""
    if isinstance(tensor, FakeTensor):
        return _fake_device.__get__(tensor)
    with torch._C.DisableTorchFunction():
        return _real_device.__get__(tensor)  # type: ignore[attr-defined]


def is_on_gpu(tensor: Tensor) -> bool:
    """A real tensor from the caller's GPU counts too."""
    return (device := device_of(tensor)) == GPU or device.type == "cuda"


def translated(value: Any) -> Any:
    """`GPU` for each way to name one, and anything else as it is."""
    if type(value) is int:
        named = torch.device("cuda", value)
    elif isinstance(value, torch.device) or (isinstance(value, str) and value.startswith("cuda")):
        named = torch.device(value)
    else:
        return value
    if named.type != "cuda":
        return value
    Current.index = named.index if Current.index is None else Current.index
    return GPU


def without_cuda(kwargs: dict[str, Any]) -> dict[str, Any]:
    if "device" in kwargs:
        kwargs = kwargs | {"device": translated(kwargs["device"])}
    return kwargs | {"pin_memory": False} if kwargs.get("pin_memory") else kwargs


def _shown_device(tensor: Tensor) -> torch.device:
    device = device_of(tensor)
    return cuda() if device == GPU and is_in_program() else device


def _to(original: Callable, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return original(tensor, *map(translated, args[:1]), *args[1:], **without_cuda(kwargs))


def _parse_to(original: Callable, *args: Any, **kwargs: Any) -> Any:
    device, *rest = original(*map(translated, args[:1]), *args[1:], **without_cuda(kwargs))
    return cuda() if device == GPU else device, *rest


def _cuda(
    _: Callable, tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any
) -> Tensor:
    return tensor.to(translated("cuda" if device is None else device), **kwargs)


def _type(original: Callable, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The old names of types, such as "torch.cuda.FloatTensor"."""
    if dtype is None:
        return original(tensor).replace("torch.", "torch.cuda.") if tensor.is_cuda else original(tensor)
    if isinstance(dtype, torch.dtype):
        return tensor.to(dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    if not name.startswith("torch.cuda."):
        return original(tensor.cpu(), dtype, *args, **kwargs)
    return tensor.to(GPU, getattr(torch, name.removeprefix("torch.cuda.")).dtype)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    _real_data.__set__(tensor, data)  # type: ignore[attr-defined]
    if isinstance(tensor, FakeTensor) and isinstance(data, FakeTensor):
        tensor.fake_device = data.fake_device


def _swap(original: Callable, tensor: Tensor, other: Tensor) -> None:
    """Modules move fake parameters this way, which fails if anything else holds one."""
    try:
        original(tensor, other)
    except RuntimeError:
        tensor.data = other.data


def _by_default(original: Callable, context: Any, device: Any) -> None:
    original(context, cuda() if translated(device) == GPU else device)  # Or torch asks for its index.


def _new_fake(original: Callable, *args: Any, **kwargs: Any) -> Tensor:
    """For the fake tensors that torch makes itself, on the device that it has been told."""
    return original(*args[:3], *map(translated, args[3:4]), *args[4:], **without_cuda(kwargs))


class _GeneratorType(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_GeneratorType):
    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls, "cpu" if translated(device) == GPU else device)  # type: ignore[call-arg]

    def set_state(self, state: Tensor) -> Any:
        return super().set_state(_with_data(state))


def _with_data(state: Tensor) -> Tensor:
    """A random state that has been through a broadcast is fake, and torch reads it through a pointer."""
    return torch.frombuffer(bytearray(state.tolist()), dtype=torch.uint8)


def install() -> None:
    make_wrapper = Tensor._make_wrapper_subclass
    for name, replacement in {
        "device": property(_shown_device),
        "is_cuda": property(lambda tensor: _shown_device(tensor).type == "cuda"),
        "is_cpu": property(lambda tensor: _shown_device(tensor).type == "cpu"),
        "get_device": lambda tensor: cuda().index if tensor.is_cuda else -1,
        "data": property(_real_data.__get__, _set_data),  # type: ignore[attr-defined]
        "pin_memory": lambda tensor, device=None: tensor,
        "is_pinned": lambda tensor, device=None: tensor.is_cpu,
        "record_stream": lambda tensor, stream: None,
        "_make_wrapper_subclass": staticmethod(lambda *a, **k: make_wrapper(*a, **without_cuda(k))),
    }.items():
        patching.replace(Tensor, name, replacement)
    patching.replace(FakeTensor, "device", property(_shown_device))
    patching.replace(FakeTensor, "__new__", staticmethod(functools.partial(_new_fake, FakeTensor.__new__)))
    patching.replace(torch, "Generator", _Generator)
    patching.wrap(
        {
            (torch, "set_rng_state"): lambda original, state: original(_with_data(state)),
            (torch.utils, "swap_tensors"): _swap,
            (DeviceContext, "__init__"): _by_default,
            (Tensor, "to"): _to,
            (Tensor, "cuda"): _cuda,
            (Tensor, "type"): _type,
            (torch._C._nn, "_parse_to"): _parse_to,
        }
    )
