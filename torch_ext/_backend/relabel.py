"""Makes a group answer to the name of a backend other than the one that serves it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_ext._compat import groups
from torch_ext._compat.patch import Patch


def backend_by_device(backend: str) -> dict[str, str]:
    """Resolves every way of naming a backend, none at all included."""
    return {
        device: str(name)
        for device, name in c10d.BackendConfig(dist.Backend(backend)).get_device_backend_map().items()
    }


def name_of(group: dist.ProcessGroup) -> str:
    return c10d._world.pg_map[group][0]


def rename(group: dist.ProcessGroup, backend: str) -> None:
    """Changes only what `dist.get_backend` answers."""
    _, store = c10d._world.pg_map[group]
    c10d._world.pg_map[group] = (backend, store)


def present_as(group: dist.ProcessGroup, backend: str, served: Mapping[str, str]) -> None:
    """`backend` is what the program asked for, and `served` the part of it that was replaced, by device."""
    rename(group, backend)
    c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(dist.Backend(backend)))
    # `group.name()` and sequence numbers go by these types.
    for device, name in served.items():
        serving = groups.backend_for(group, torch.device(device))
        dist.ProcessGroup._register_backend(
            group, torch.device(device), dist.Backend.backend_type_map[name], serving
        )
    names = backend_by_device(backend).values()
    default = "nccl" if "nccl" in names else "gloo"
    dist.ProcessGroup._set_default_backend(group, dist.Backend.backend_type_map[default])
    if default == "gloo":
        _guard_ddp_logger()


def _poses_as_gloo(group: dist.ProcessGroup) -> bool:
    names = {backend.name() for backend in groups.backends_of(group)}
    return bool(names) and "gloo" not in names and group.name() == "gloo"


@functools.cache
def _guard_ddp_logger() -> None:
    """DDP's logger casts the backend of any group named "gloo" to gloo's class, and follows a pointer in it.

    So our groups go without that name while it looks. It does not tell which group it is for.
    """

    def guarded(log: Any, *arguments: Any, **named: Any) -> None:
        posing = list(filter(_poses_as_gloo, c10d._world.pg_map))  # Split groups inherit the name.
        try:
            for group in posing:
                dist.ProcessGroup._set_default_backend(group, dist.ProcessGroup.BackendType.CUSTOM)
            log(*arguments, **named)
        finally:
            for group in posing:
                dist.ProcessGroup._set_default_backend(group, dist.ProcessGroup.BackendType.GLOO)

    Patch.wrapping(dist.Logger, "set_construction_data_and_log", guarded).apply()
