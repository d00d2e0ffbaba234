"""The inside of make_fx."""

import sys
from collections.abc import Callable, Container
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_ext._compat.compilers import PROXY_TENSOR
from torch_ext._compat.dispatch import tree_leaves
from torch_ext._compat.wrapping import wrap

_module: Any = sys.modules[PROXY_TENSOR]  # Its package does not have it yet, when its import ends.


def current_tracer() -> Any:
    mode = _module.get_proxy_mode()
    return mode and mode.tracer


def forget_constants(tracer: Any, arguments: Any) -> None:
    """The tracer knows the value of a one-element torch.tensor(...), and works out what follows from it."""
    slots = [
        tracer.tensor_tracker.get(leaf) for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)
    ]
    if known := {_memory_of(slot.constant) for slot in slots if slot and slot.constant is not None}:
        for slot in tracer.tensor_tracker.values():
            if slot.constant is not None and _memory_of(slot.constant) in known:
                slot.constant = None


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def never_run_on_constants(ops: Container[Any]) -> None:
    """A fake tensor knows such a value too, and an op that gets only those is run for real."""

    def dispatch(original: Any, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if op in ops:
            for leaf in tree_leaves((args, kwargs)):
                if mode.is_our_fake(leaf) and leaf.constant is not None:
                    mode.fake_tensor_converter.invalidate_constant_aliases(leaf.constant)
        return original(mode, op, types, args, kwargs)

    wrap(FakeTensorMode, "_dispatch_impl", dispatch)


def wrap_trace(wrapper: Callable[..., Any]) -> None:
    """Wraps the function that traces one graph, given the callable and the tracer."""
    wrap(_module, "dispatch_trace", wrapper)


def wrap_recording(wrapper: Callable[..., Any]) -> None:
    """Wraps the function that records and runs one op, given the mode and the op."""
    wrap(_module, "proxy_call", wrapper)
