"""How a plan patches torch. It does so in its own processes only, so nothing is ever put back."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch_ext._compat.patch import Hooks, Patch

_HAVE_NO_ALIASES = ("posix", "_io", "sympy", "mpmath", "networkx")
_replaced: dict[int, tuple[Any, Any]] = {}


def replace(owner: Any, name: str, replacement: Any) -> None:
    """Releases of torch differ in what they have, and what one lacks needs no replacement."""
    if hasattr(owner, name):
        Patch(owner, name, replacement).apply()


def wrap(hooks: Hooks, gate: Callable[[], Any] | None = None) -> None:
    """With a `gate`, a hook gets its result first, and does not run where that is None."""
    for (owner, name), hook in hooks.items():
        if hasattr(owner, name):
            original = getattr(owner, name)
            Patch.wrapping(owner, name, hook, gate).apply()
            if inspect.ismodule(owner) and (inspect.isfunction(original) or name.endswith("open")):
                _replaced[id(original)] = original, getattr(owner, name)


def reach_aliases() -> None:
    """Gives the replacements to modules that have imported the wrapped functions by name."""
    own_names = {original.__name__ for original, _ in _replaced.values()}
    for module_name, module in list(sys.modules.items()):
        package = module_name.partition(".")[0]
        if package in _HAVE_NO_ALIASES or not inspect.ismodule(module):
            continue
        values = object.__getattribute__(module, "__dict__")  # A lazy module would load at any other touch.
        # To touch each of torch's objects would copy most of the caller's pages.
        for name in values.keys() & own_names if package == "torch" else list(values):
            if id(values[name]) in _replaced:
                replace(module, name, _replaced[id(values[name])][1])
    _replaced.clear()
