"""What a dry run changes in torch while it lasts. Other threads pass through to torch's own code."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torch_ext._compat.patch import Patch, applied
from torch_ext._costs.pretend.snapshot import Hooks, Snapshot
from torch_ext._graphs.calls.local import active_mode, is_answering_locally
from torch_ext._graphs.jit.kernels import COALESCING_PATCHES

_lock = threading.Lock()


def _current_snapshot() -> Snapshot | None:
    return getattr(active_mode(), "snapshot", None)


def _is_alone() -> bool:
    """A rank of a plan is not: it owns its wrappers, and has pretend peers to answer them."""
    return not getattr(active_mode(), "has_peers", False)


def _hook(owner: Any, name: str, hook: Callable[..., Any], applies: Callable[[], bool]) -> Patch:
    return Patch.wrapping(owner, name, hook, lambda: _current_snapshot() if applies() else None)


@functools.cache
def _patches() -> list[Patch]:
    from torch_ext._costs.pretend.wrappers import compiler, ddp, fsdp1, fsdp2, objects, pipelining

    stance = compiler.EagerStance(lambda: _current_snapshot() is not None, lambda: patches[0].original)
    patches: list[Patch] = [Patch(*compiler.STANCE, stance), *COALESCING_PATCHES]
    tables: list[tuple[Hooks, Callable[[], bool]]] = [(compiler.HOOKS, lambda: True)]
    for module in (ddp, fsdp1, fsdp2, objects, pipelining):
        tables += [
            (module.HOOKS, _is_alone),
            (module.PRETENCES, lambda: _is_alone() and is_answering_locally()),
        ]
    for hooks, applies in tables:
        for owner, by_name in hooks.items():
            patches += [_hook(owner, name, hook, applies) for name, hook in by_name.items()]
    return patches


@contextmanager
def restoring(snapshot: Snapshot) -> Iterator[None]:
    """Parallel wrappers that run under a mode with these `snapshot` get their state back at the end."""
    from torch_ext._costs.pretend.wrappers.dtensor import save_caches

    with _lock:
        patches = _patches()
    with ExitStack() as stack:
        stack.enter_context(applied(patches))
        stack.callback(torch.clear_autocast_cache)  # It may hold casts of pretend weights.
        save_caches(stack.enter_context(snapshot))
        yield
