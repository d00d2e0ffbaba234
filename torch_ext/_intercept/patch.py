"""Temporary replacement of attributes of torch, for the few calls that do not reach the dispatcher."""

import threading
from typing import Any

_INHERITED = object()


class SharedPatch:
    """Replaces an attribute while any thread is inside the block.

    Every thread sees the replacement, so it must defer to `original` for those that did not ask for it.
    """

    def __init__(self, owner: Any, name: str, replacement: Any) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._lock = threading.Lock()
        self._users = 0
        self.original: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self.original = vars(self._owner).get(self._name, _INHERITED)
                setattr(self._owner, self._name, self._replacement)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users > 0:
                return
            if self.original is _INHERITED:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self.original)
