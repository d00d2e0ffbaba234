"""What a dry run changes in torch while it lasts. Other threads pass through to torch's own code."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from torch_ext._compat.patch import Patch, applied, patches_for
from torch_ext._costs.pretend.snapshot import Snapshot, current_snapshot
from torch_ext._graphs.calls.local import active_mode, is_answering_locally
from torch_ext._graphs.jit.kernels import COALESCING_PATCHES

_lock = threading.Lock()


def _snapshot_if_alone() -> Snapshot | None:
    """A rank of a plan is not: it owns its wrappers, and has pretend peers to answer them."""
    return None if getattr(active_mode(), "has_peers", False) else current_snapshot()


@functools.cache
def _patches() -> list[Patch]:
    from torch_ext._costs.pretend.wrappers import compiler, ddp, fsdp1, fsdp2, objects, pipelining

    pretences = fsdp2.PRETENCES | objects.PRETENCES | pipelining.PRETENCES
    return [
        compiler.STANCE,
        *COALESCING_PATCHES,
        *patches_for(compiler.HOOKS, current_snapshot),
        *patches_for(ddp.HOOKS | fsdp1.HOOKS | fsdp2.HOOKS | pipelining.HOOKS, _snapshot_if_alone),
        *patches_for(pretences, lambda: _snapshot_if_alone() if is_answering_locally() else None),
    ]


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
