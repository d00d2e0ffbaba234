"""torch's table of backend plug-ins. Every ``import torch`` loads this module, so it stays light."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, KeysView
from typing import Any


class _Plugins(dict[str, Any]):
    """The table, made to work for "device:backend" strings up to torch 2.13.

    There a new group takes its default backend from the first of ``keys()``. Any plug-in leaves a "cpu:gloo"
    group without one, no plug-in gives a "cpu:myext" group gloo, and only a lower-case name is ever matched.
    So the answer has to depend on the group being made, which only the caller's frame tells.
    """

    def __init__(self, plugins: dict[str, Any], ours: str) -> None:
        super().__init__(plugins)
        self._ours = ours

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        config: Any = sys._getframe(1).f_locals.get("backend_config")
        if not hasattr(config, "device_backend_map"):
            return super().keys()
        if self._ours in config.device_backend_map.values():
            return {self._ours: None}.keys()
        return {name: None for name in self if name != self._ours.upper()}.keys()


def register_once(name: str, create: Callable[[Any, Any], Any], make_group: Callable[..., Any]) -> None:
    """torch then makes each group through `make_group(backend, make, is_first_rank)`.

    There `make(backend)` is torch's own way, with the group's other arguments.
    """
    from torch.distributed import Backend, distributed_c10d

    if name.upper() in Backend._plugins:
        return
    Backend._plugins = _Plugins(Backend._plugins, name)
    Backend.register_backend(name, create, extended_api=True, devices=["cpu", "cuda"])
    original = distributed_c10d._new_process_group_helper

    @functools.wraps(original)
    def helper(
        group_size: int,
        group_rank: int,
        global_ranks_in_group: list[int],
        backend: str,
        *rest: Any,
        **named: Any,
    ) -> Any:
        def make(backend: str) -> Any:
            return original(group_size, group_rank, global_ranks_in_group, backend, *rest, **named)

        rank = distributed_c10d.get_rank() if global_ranks_in_group else group_rank
        return make_group(backend, make, rank == 0)

    distributed_c10d._new_process_group_helper = helper  # type: ignore[assignment]
