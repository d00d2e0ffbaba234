"""Serves the groups that a program asks of gloo or NCCL, as MYEXT_REPLACE says."""

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_ext._backend import BACKEND_NAME, relabel
from torch_ext._backend.lookup import find_backend
from torch_ext._backend.settings import replaced_backends
from torch_ext._compat import temporary

replacing = contextvars.ContextVar("replacing", default=False)
"""Whether the group being made was asked of another backend."""


def make_group(
    make_with: Callable[..., Any],
    size: int,
    rank: int,
    members: list[int],
    backend: str,
    *rest: Any,
    **named: Any,
) -> Any:
    """Calls torch's maker of groups, `make_with`, with myext in place of the replaced backends."""

    def make(backend: str) -> Any:
        return make_with(size, rank, members, backend, *rest, **named)

    is_first_rank = (dist.get_rank() if members else rank) == 0
    replaced = replaced_backends()
    asked = relabel.backend_by_device(backend)
    served = {device: name for device, name in asked.items() if name in replaced}
    if not served:
        return make(backend)
    substitute = ",".join(
        f"{device}:{BACKEND_NAME if device in served else name}" for device, name in asked.items()
    )
    with temporary.variable(replacing, True):
        group, store = make(substitute)
    # torch gives no group to a rank outside it, and an earlier one for a tag that it knows.
    if isinstance(group, dist.ProcessGroup) and relabel.name_of(group) == substitute:
        relabel.present_as(group, backend, served)
        native = find_backend(group)
        assert native
        on_gpu = next((name for device, name in served.items() if device != "cpu"), BACKEND_NAME)
        native._aliases = [served.get("cpu", BACKEND_NAME), on_gpu]
    if is_first_rank:
        _announce(replaced)
    return group, store


@functools.cache
def _announce(replaced: tuple[str, ...]) -> None:
    notice = f"myext: serving this job's {' and '.join(replaced)} groups, as MYEXT_REPLACE asks"
    print(notice, file=sys.stderr, flush=True)


def runs_on_gloo(store: dist.Store, own_rank: int) -> Callable[[int], bool]:
    """Tells the ranks of a new group that are setting it up on gloo itself, by the addresses they publish."""

    def has_published(rank: int) -> bool:
        return store.check([f"0/{rank}"])

    # If this rank has an address there too, they are an earlier group's.
    return lambda rank: has_published(rank) and not has_published(own_rank)
