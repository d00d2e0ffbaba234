"""The phase and the module that a rank is in."""

import bisect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from torch_ext._costs.plan import training

PHASES = ("forward", "backward", "optimizer")
_NO_BACKWARD = -1


class Scopes:
    def __init__(self) -> None:
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """All that the rank has made."""
        self.optimizer_steps: list[int | None] = []
        """The backward pass that each running step began in, or None while its closure runs."""
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._running: list[tuple[str, int]] = []
        # Autograd numbers its nodes as it makes them, so a number tells in which module that was.
        self._first_nodes: list[int] = [0]
        self._owners: list[str | None] = [None]
        self._last_in_backward: str | None = None

    def roots(self) -> list[nn.Module]:
        modules = list(self.modules.values())
        children = {child for module in modules for child in module.children()}
        return [module for module in modules if module not in children]

    def name_modules(self) -> None:
        self._names.clear()
        for root in self.roots():
            for name, module in root.named_modules():
                self._names.setdefault(module, name)

    def name_of(self, module: nn.Module) -> str:
        return self._names.get(module, self._innermost() or "")

    def _innermost(self) -> str | None:
        return self._running[-1][0] if self._running else None

    @contextmanager
    def calling(self, module: nn.Module) -> Iterator[None]:
        if not self._running and module not in self._names:
            self.name_modules()
        self._running.append((self.name_of(module), training.backward_pass()))
        self._note_owner()
        try:
            yield
        finally:
            self._running.pop()
            self._note_owner()

    def _note_owner(self) -> None:
        self._first_nodes.append(training.next_node_number())
        self._owners.append(self._innermost())

    def phase(self) -> str | None:
        """None outside modules, backward passes and optimizers."""
        backward_pass = training.backward_pass()
        if self.optimizer_steps and self.optimizer_steps[-1] == backward_pass:
            return "optimizer"
        if backward_pass != _NO_BACKWARD:
            return "backward"
        return "forward" if self._running or self.optimizer_steps else None

    def is_recomputing(self) -> bool:
        """In backward: whether this is forward work that checkpointing repeats."""
        return self._is_in_module() or torch.is_grad_enabled()

    def _is_in_module(self) -> bool:
        """In backward, only a module that was called again counts, as checkpointing calls it."""
        return bool(self._running) and self._running[-1][1] == training.backward_pass()

    def module(self) -> str | None:
        if self._is_in_module() or training.backward_pass() == _NO_BACKWARD:
            return self._innermost()
        node = training.running_node()
        if node is not None and training.accumulated_leaf(node) is None:
            made_at = bisect.bisect_right(self._first_nodes, node._sequence_nr()) - 1
            self._last_in_backward = self._owners[made_at]
        return self._last_in_backward
