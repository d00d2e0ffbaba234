"""A second table of process groups beside torch's own, and groups that have no peers."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as bindings
from torch.distributed import distributed_c10d as c10d


def copy_table() -> Any:
    table = type("Table", (), {"pg_config_info": c10d._World.pg_config_info})()
    for name, attribute in vars(c10d._World).items():
        if isinstance(attribute, property) and name != "pg_config_info":
            value = getattr(c10d._world, name)
            setattr(table, name, copy.copy(value) if isinstance(value, dict | list) else value)
    table.tags_to_pg = {tag: list(groups) for tag, groups in table.tags_to_pg.items()}
    return table


def empty_table() -> Any:
    table = copy_table()
    for value in vars(table).values():
        if isinstance(value, dict | list):
            value.clear()
    table.group_count = 1  # The default group has had its name.
    return table


def register_fake_group(
    name: str, size: int, rank: int, description: str
) -> tuple[dist.ProcessGroup, dist.Store]:
    store = dist.PrefixStore(name, dist.HashStore())
    group = dist.ProcessGroup(store, rank, size)
    fake: Any = bindings.FakeProcessGroup
    options = fake.Options()
    options.error_on_collective = True  # Reached only from another thread, or after the dry run.
    engine, custom = fake._create_internal(rank, size, options), dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(custom)
    for device in ("cpu", "cuda", "xpu", "meta"):
        group._register_backend(torch.device(device), custom, engine)
    group._set_group_name(c10d.GroupName(name))
    group._set_group_desc(description)
    bindings._register_process_group(c10d.GroupName(name), group)
    return group, store
