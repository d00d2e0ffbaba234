"""What torchrun would give a rank: its variables, and a rendezvous that meets nobody."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_ext._costs.plan import patching
from torch_ext._costs.plan.rank import Rank
from torch_ext._costs.plan.source_lines import current_line

DIFFER_BY_RANK = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "ROLE_RANK")


def set_variables(rank: int, world_size: int, ranks_per_host: int) -> None:
    host, local_rank = divmod(rank, ranks_per_host)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": min(ranks_per_host, world_size - host * ranks_per_host),
        "GROUP_RANK": host,
        "GROUP_WORLD_SIZE": -(-world_size // ranks_per_host),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 0,  # No job listens there.
        "TORCHELASTIC_RUN_ID": "plan",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "OMP_NUM_THREADS": 1,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    # On a GPU transformers would download binaries, which take no fake tensors.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    for name in ("TORCHELASTIC_ERROR_FILE", "TORCH_DIST_INIT_BARRIER"):  # Those of a live job.
        os.environ.pop(name, None)


class _OwnStore(dist.HashStore):
    """Stands for a store that would reach other processes, perhaps those of a live job."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def get(self, key: str) -> bytes:
        self.wait([key])
        return super().get(key)

    def wait(self, keys: list[str], *args: Any) -> None:  # type: ignore[override]
        if not self.check(keys):
            raise RuntimeError(
                f"myext: the code at {current_line()} waits for a store, which pretend ranks do not share. "
                "Pass the value with dist.broadcast_object_list"
            )


def _rendezvous(
    own: Rank, original: Callable, url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
) -> Iterator[tuple[dist.Store, int, int]]:
    yield _OwnStore(), own.world.rank if rank < 0 else rank, own.world.size if world_size < 0 else world_size


def _make_group(
    own: Rank, original: Callable, size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any
) -> Any:
    world = own.world
    if kwargs.get("group_desc") != "default_pg":
        return original(size, rank, ranks, backend, *args, **kwargs)
    if (size, rank) not in ((world.size, world.rank), (-1, -1)):
        raise RuntimeError(
            f"myext: the code at {current_line()} starts rank {rank} of {size}, but this is "
            f"rank {world.rank} of {world.size}. Take both from torchrun's variables"
        )
    group = world.new_group(world.size, world.rank, backend, "default_pg")
    return group, world.table.pg_map[group][1]


def _refuse_to_spawn(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"myext: the code at {current_line()} starts ranks of its own, which would train for real. "
        "Plan the script that torchrun would run"
    )


def take_over_default_group() -> None:
    """Inside the rank's world, whose own patch of the group maker this goes on top of."""
    patching.wrap({(c10d, "_new_process_group_helper"): _make_group}, lambda: Rank.current)


def install() -> None:
    patching.wrap({(c10d, "rendezvous"): _rendezvous}, lambda: Rank.current)
    patching.wrap({(sys.modules["torch.multiprocessing.spawn"], "start_processes"): _refuse_to_spawn})
    patching.replace(c10d, "_get_default_timeout", lambda _: dist.default_pg_timeout)  # It warns of NCCL.
    for name in ("TCPStore", "FileStore"):
        patching.replace(dist, name, _OwnStore)
