"""The environment variables that myext reads when it makes a group."""

import os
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
    typed, names = os.environ.get("MYEXT_REPLACE"), _listed("MYEXT_REPLACE")
    for name in names:
        if name.lower() not in REPLACEABLE:
            raise ValueError(f"MYEXT_REPLACE={typed!r}: {name!r} is not one of {', '.join(REPLACEABLE)}")
    return tuple(sorted({name.lower() for name in names}))


def chosen_interfaces() -> list[str]:
    return _listed("GLOO_SOCKET_IFNAME")


def _listed(variable: str) -> list[str]:
    return [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]


def _choice(variable: str, choices: tuple[str, ...], default: str) -> str:
    typed = os.environ.get(variable, "")
    value = typed.strip().lower() or default
    if value not in choices:
        raise ValueError(f"{variable}={typed!r} is not one of {', '.join(choices)}")
    return value
