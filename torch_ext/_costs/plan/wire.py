"""What a rank and the job say to each other, and how it is pickled.

A rank sends each group, call and value once, and its number after that. Chains of values are sent link by
link, since they may be longer than Python's stack.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat.dispatch import OpOverload, lookup_op, outside_all_modes
from torch_ext._compat.tensors import tensors_in
from torch_ext._costs.plan.events import Event, Group, Posted
from torch_ext._costs.plan.values import SMALL_BYTES, Contents, Lazy


@dataclass
class Request:
    """`kind` names the method of `Job` that answers it."""

    kind: str
    subject: Any
    events: list[Event]
    """The calls and waits since the last request."""
    line: str


def _tensor(dtype: torch.dtype, shape: tuple[int, ...], data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)


class Payload(Lazy):
    """A value that is sent whatever its size, as a pickled object is."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return lookup_op, (value.name(),)
        if isinstance(value, torch.Generator):  # The draw has a seed.
            return type(None), ()
        if not isinstance(value, Tensor):
            return NotImplemented
        data = bytearray(value.nbytes)
        if data:
            _tensor(value.dtype, value.shape, data).copy_(value)
        return _tensor, (value.dtype, tuple(value.shape), data)


def dumps(value: Any) -> bytes:
    """For a reply, which holds no group, call or lazy value."""
    with outside_all_modes():
        _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class Encoder:
    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def dumps(self, request: Request) -> bytes:
        unsent: list[Any] = []

        class Pickler(_Pickler):
            def persistent_id(_, value: Any) -> Any:
                if type(value) not in (Group, Posted, Lazy, Contents):
                    return None
                if value in self._numbers:
                    return (self._numbers[value],)
                self._numbers[value] = len(self._numbers)
                if type(value) is Group:
                    return self._numbers[value], Group, value.name, value.members, value.label
                unsent.append(value)
                return self._numbers[value], type(value)

        with outside_all_modes():
            pickler = Pickler(file := io.BytesIO())
            pickler.dump(request)
            while unsent:
                pickler.dump((value := unsent.pop(), _state_of(value)))
            pickler.dump(None)
        return file.getvalue()


def _state_of(value: Any) -> dict[str, Any]:
    if type(value) is Posted:  # Only the last step's calls have a cost, and which that is shows later.
        return vars(value) | {"cost": None}
    if type(value) is not Lazy or value.needs_peers:
        return vars(value)
    known = value.get()
    size = sum(each.nbytes for each in tensors_in(known))
    return vars(Lazy(value=known if size <= SMALL_BYTES else None))


class Decoder:
    def __init__(self, group: Callable[..., Group]) -> None:
        self._group = group
        self._objects: dict[int, Any] = {}

    def loads(self, data: bytes) -> Request:
        class Unpickler(pickle.Unpickler):
            def persistent_load(_, key: Any) -> Any:
                if len(key) > 1:
                    number, kind, *fields = key
                    self._objects[number] = self._group(*fields) if kind is Group else object.__new__(kind)
                return self._objects[key[0]]

        unpickler = Unpickler(io.BytesIO(data))
        request = unpickler.load()
        for value, state in iter(unpickler.load, None):
            vars(value).update(state)
        return request
