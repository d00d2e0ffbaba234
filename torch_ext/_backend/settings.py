"""The environment variables that myext reads, or sets for torch, when it makes a group."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

CHECKS = ("host", "network", "all")
GPU_ROUTES = ("auto", "shared", "nccl", "host")
NETWORKS = ("auto", "gloo", "ucx")
REPLACEABLE = ("gloo", "nccl")


@dataclass(frozen=True)
class Settings:
    host_id: str
    checks: str
    gpu_route: str
    network: str
    replace: tuple[str, ...]

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls(
            host_id=os.environ.get("MYEXT_HOST_ID", "").strip(),
            checks=_choice("MYEXT_CHECKS", CHECKS, default="network"),
            gpu_route=_choice("MYEXT_GPU_ROUTE", GPU_ROUTES, default="auto"),
            network=_choice("MYEXT_NETWORK", NETWORKS, default="auto"),
            replace=replaced_backends(),
        )

    def shared(self) -> dict[str, str]:
        """The settings that all ranks must have alike."""
        return {
            "MYEXT_CHECKS": self.checks,
            "MYEXT_GPU_ROUTE": self.gpu_route,
            "MYEXT_NETWORK": self.network,
            "MYEXT_REPLACE": ",".join(self.replace) or "unset",
        }


def replaced_backends() -> tuple[str, ...]:
    typed = os.environ.get("MYEXT_REPLACE", "")
    names = [name.strip() for name in typed.split(",") if name.strip()]
    for name in names:
        if name.lower() not in REPLACEABLE:
            raise ValueError(f"MYEXT_REPLACE={typed!r}: {name!r} is not one of {', '.join(REPLACEABLE)}")
    return tuple(sorted({name.lower() for name in names}))


def _choice(variable: str, choices: tuple[str, ...], default: str) -> str:
    typed = os.environ.get(variable, "")
    value = typed.strip().lower() or default
    if value not in choices:
        raise ValueError(f"{variable}={typed!r} is not one of {', '.join(choices)}")
    return value


@contextlib.contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """For the parts of torch that take their settings from nowhere else."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
