"""Defines the ops of saved graphs, and has each tool of torch load its adapter when it is first used."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.library import Library

from torch_ext._compat.imports import when_imported
from torch_ext._graphs import adapters, library
from torch_ext._graphs.calls.forms import COLLECTIVE_FUNCTIONS, FORM_OF_OP

_PROXY_TENSOR = "torch.fx.experimental.proxy_tensor"
# A registration lasts as long as its Library.
_JIT, _FX, _C10D = Library("myext", "FRAGMENT"), Library(library.FX, "FRAGMENT"), Library("c10d", "FRAGMENT")


def enable_tracing() -> None:
    """Lets torch's compilers, tracers and loaders handle every collective, on any backend.

    These are ``torch.compile``, ``torch.export``, ``make_fx``, ``torch.jit``, fvcore and mmengine.
    Creating a myext group calls this. Call it yourself with gloo or NCCL, or to load a file before the group
    exists. Further calls do nothing.

    >>> import torch, torch.distributed as dist, torch_ext
    >>> torch_ext.enable_tracing()
    >>> def total(x):
    ...     x = x.clone()
    ...     dist.all_reduce(x)
    ...     return x
    >>> with torch_ext.dry_run(world_size=4):
    ...     traced = torch.jit.trace(total, torch.zeros(2))
    ...     traced(torch.ones(2))
    tensor([4., 4.])
    """
    adapters.attempt("jit.ops", lambda: library.define_jit_ops(_JIT))
    adapters.attempt("fx.ops", lambda: library.define_fx_ops(_FX))
    adapters.attempt("triggers", _set_triggers)


def _set_triggers() -> None:
    _on_first_use("torch.jit._trace", "_create_interpreter_name_lookup_fn", _adapt_tracer)
    _on_first_use("torch.jit._trace", "ONNXTracedModule.__init__", lambda: adapters.load("jit.counted_state"))
    _on_first_use(_PROXY_TENSOR, "PythonKeyTracer.__init__", _adapt_make_fx)
    _on_first_use("torch._dynamo", "output_graph.OutputGraph.__init__", _adapt_dynamo)
    when_imported("torch.onnx._internal.exporter._core", lambda _: adapters.load("fx.onnx"))


def _on_first_use(module: str, function: str, adapt: Callable[[], object]) -> None:
    """Every use of the tool starts with that function of that module."""
    adapt_once = functools.partial(adapters.attempt, function, adapt)

    def set_trigger(owner: Any) -> None:
        *path, name = function.split(".")
        try:
            adapters.before_first_call(functools.reduce(getattr, path, owner), name, adapt_once)
        except AttributeError:
            adapt_once()

    when_imported(module, set_trigger)


def _adapt_tracer() -> None:
    if not adapters.load("jit.adapter"):
        for op in FORM_OF_OP:
            _C10D.impl(op, functools.partial(adapters.refuse, "jit.adapter"), "Tracer")


def _adapt_make_fx() -> None:
    if not adapters.load("fx.proxy"):
        mode = sys.modules[_PROXY_TENSOR].ProxyTorchDispatchMode
        for op in FORM_OF_OP:
            torch.library.register_torch_dispatch(
                op, mode, functools.partial(adapters.refuse, "fx.proxy"), lib=_C10D
            )


def _adapt_dynamo() -> None:
    adapters.load("fx.proxy")
    if not adapters.load("fx.dynamo"):
        # dynamo would put some calls into the graph by itself, with other gradients than eager's.
        break_graph = torch.compiler.disable(lambda: None, reason=adapters.why_refused("fx.dynamo"))
        for function in COLLECTIVE_FUNCTIONS:
            substitute = torch.compiler.substitute_in_graph(function, skip_signature_check=True)
            substitute(lambda *args, **kwargs: break_graph())
