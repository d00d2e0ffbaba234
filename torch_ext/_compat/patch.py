"""The one way in which we replace an attribute of torch. `patch_table` lists what is replaced, and why."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

Hooks = dict[tuple[Any, str], Callable[..., Any]]
"""By owner and name, as `Patch.wrapping` takes them."""

_INHERITED = object()
_lock = threading.RLock()
in_force: list[Patch] = []
"""Oldest first."""


class Patch:
    """Replaces an attribute while any thread is inside the block, or for good after `apply`.

    Every thread sees the replacement, so it must defer to `original` for those that did not ask for it.
    """

    def __init__(self, owner: Any, name: str, replacement: Any) -> None:
        self.owner, self.name, self._replacement = owner, name, replacement
        self.original = inspect.getattr_static(owner, name)
        self._users = 0
        self._previous: Any = None

    @classmethod
    def wrapping(
        cls, owner: Any, name: str, hook: Callable[..., Any], gate: Callable[[], Any] | None = None
    ) -> Patch:
        """Calls `hook(original, *args, **kwargs)` in place of a function or method.

        With a `gate`, the hook gets `gate()` before those, and where that is None the original runs instead.
        """

        @functools.wraps(getattr(owner, name))
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if gate is None:
                return hook(patch.original, *args, **kwargs)
            if (state := gate()) is None:
                return patch.original(*args, **kwargs)
            return hook(state, patch.original, *args, **kwargs)

        patch = cls(owner, name, replacement)
        return patch

    def apply(self) -> None:
        with _lock:
            if self._users == 0:
                self.original = inspect.getattr_static(self.owner, self.name)
                self._previous = vars(self.owner).get(self.name, _INHERITED)
                setattr(self.owner, self.name, self._replacement)
                in_force.append(self)
            self._users += 1

    def undo(self) -> None:
        with _lock:
            self._users -= 1
            if self._users > 0:
                return
            in_force.remove(self)
            for later in in_force:  # Threads may leave in any order.
                if later._previous is self._replacement and later.name == self.name:
                    later.original, later._previous = self.original, self._previous
                    return
            if self._previous is _INHERITED:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self._previous)

    __enter__ = apply

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patches_for(hooks: Hooks, gate: Callable[[], Any]) -> list[Patch]:
    return [Patch.wrapping(owner, name, hook, gate) for (owner, name), hook in hooks.items()]


@contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield
