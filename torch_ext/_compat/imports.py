"""Runs code when the program imports a module."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _ImportWatcher:
    """A finder that lets the others find the module, and calls back after its body has run."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], object]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                for callback in self.callbacks.pop(name, ()) if module.__name__ == name else ():
                    callback(module)

            spec.loader.exec_module = execute_and_call_back
        return spec


_watcher = _ImportWatcher()


def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    """Calls back with the module, at once if it is imported already."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _watcher.callbacks.setdefault(name, []).append(callback)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
