"""Loads the adapter to each of torch's tools when that tool is first used.

Adapters rest on torch's private names. Where those have changed, the adapter stays out, so that the tool
works as it does without us, and capturing a collective raises.
"""

import functools
import importlib
import inspect
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torch_ext._compat.imports import when_imported
from torch_ext._compat.patch import Patch, in_force

_lock = threading.RLock()
_loaded: set[str] = set()
_failures: dict[str, Exception] = {}


def hook(owner: Any, name: str, function: Callable[..., Any]) -> Patch:
    """`Patch.wrapping`, if torch's function still starts with the parameters that `function` names."""

    def named(of: Any) -> list[str]:
        parameters = inspect.signature(of).parameters.values()
        return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    expected, found = named(function)[1:], named(getattr(owner, name))
    if found and found[: len(expected)] != expected:  # Another library's wrapper may name none.
        raise TypeError(f"{name} takes ({', '.join(found)}), where myext expects ({', '.join(expected)})")
    return Patch.wrapping(owner, name, function)


def attempt(tool: str, action: Callable[[], object]) -> bool:
    """Runs `action` once for each tool, and says whether it has succeeded."""
    with _lock:
        if tool not in _loaded:
            _loaded.add(tool)
            try:
                action()
            except Exception as error:
                _failures[tool] = error
        return tool not in _failures


def load(adapter: str) -> bool:
    """Applies all of the module's `PATCHES`, or none if it does not import."""

    def install() -> None:
        for patch in importlib.import_module(f"{__package__}.{adapter}").PATCHES:
            patch.apply()

    return attempt(adapter, install)


def before_first_call(owner: Any, name: str, callback: Callable[[], object]) -> None:
    def trigger(original: Any, *args: Any, **kwargs: Any) -> Any:
        with _lock:  # The trigger stays in place meanwhile, so other threads wait here.
            if patch in in_force:
                callback()
                patch.undo()
        return original(*args, **kwargs)

    patch = Patch.wrapping(owner, name, trigger)
    patch.apply()


def why_refused(tool: str) -> str:
    error = _failures[tool]
    return (
        f"myext: cannot capture a collective, since torch {torch.__version__} has changed what the adapter "
        f"{tool} relies on ({type(error).__name__}: {error}). Upgrade torch_ext, or keep the call eager"
    )


def refuse(tool: str, *arguments: object) -> NoReturn:
    raise RuntimeError(why_refused(tool)) from _failures[tool]


@functools.cache
def _adapt_later_stages() -> None:
    when_imported("torch._functorch.aot_autograd", lambda _: load("fx.aot_autograd"))
    when_imported("torch._inductor.compile_fx", lambda _: load("fx.inductor"))


def prepare_compilers() -> None:
    """For a graph that has a collective. Until there is one, the compilers' later stages are left alone."""
    _adapt_later_stages()
    load("fx.proxy")
    for tool in ("fx.ops", "fx.proxy", "fx.export", "fx.aot_autograd", "fx.inductor"):
        if tool in _failures:
            refuse(tool)
