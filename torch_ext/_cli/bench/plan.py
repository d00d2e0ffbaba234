"""What a run measures."""

import itertools
from dataclasses import dataclass

SIZED_OPS = ("all_reduce", "all_gather", "reduce", "reduce_scatter", "broadcast", "all_to_all", "ping_pong")
DDP_OPS = ("ddp_communication", "ddp_compute")
PROGRAMS = (*DDP_OPS, "fsdp2_step", "tp_decode")
OPS = (*SIZED_OPS, "barrier", "new_group", *PROGRAMS)
DTYPES = ("float32", "bfloat16", "float16")
MODES = ("sync", "async")
RIVALS = ("gloo", "openmpi", "nccl")
LIMITS = ("copy", "noop")
PEERS = ("myext", *RIVALS, *LIMITS)


def exact_size(size: int) -> str:
    """Never rounded, since it names a row."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size % scale == 0:
            return f"{size // scale} {unit}"
    return f"{size} B"


@dataclass(frozen=True)
class Case:
    """One row of the report. A field that does not apply to the operation is None."""

    op: str
    dtype: str | None = None
    mode: str | None = None
    size: int | None = None

    @property
    def series(self) -> str:
        """What cases that differ only in size have in common."""
        return " ".join(filter(None, (self.op, self.dtype, self.mode)))

    def __str__(self) -> str:
        return f"{self.series} {exact_size(self.size)}" if self.size else self.series


@dataclass(frozen=True)
class Plan:
    ops: list[str]
    sizes: list[int]
    dtypes: list[str]
    modes: list[str]
    peers: list[str]
    ranks: int
    threads: int
    hosts: int | None
    device: str
    rounds: int
    json: str | None
    plot: str | None

    def cases(self) -> list[Case]:
        cases = []
        for op in self.ops:
            if op in SIZED_OPS:
                cases += [Case(op, *rest) for rest in itertools.product(self.dtypes, self.modes, self.sizes)]
            elif op == "barrier":
                cases += [Case(op, mode=mode) for mode in self.modes]
            else:
                cases.append(Case(op))
        return cases
