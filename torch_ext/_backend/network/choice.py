"""The ranks agree on an engine: UCX if all have it and can connect, unless MYEXT_NETWORK names one."""

import base64
import contextlib
import time
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torch_ext._backend.bootstrap.channel import BootstrapChannel
from torch_ext._backend.bootstrap.rendezvous import Bootstrap
from torch_ext._backend.network import ucx
from torch_ext._backend.network.gloo import connect_gloo
from torch_ext._text import spell

if TYPE_CHECKING:
    from torch_ext._C import NetworkEngine, UcxEngine

# How long "auto" waits for a round trip, which a firewall may swallow.
_GREETING_SECONDS = 10


def connect_hosts(bootstrap: Bootstrap, setting: str, host_of: Sequence[int]) -> "NetworkEngine":
    engine = None if setting == "gloo" else _connect_ucx(bootstrap, host_of, required=setting == "ucx")
    return engine or connect_gloo(bootstrap)


def _connect_ucx(bootstrap: Bootstrap, host_of: Sequence[int], required: bool) -> "NetworkEngine | None":
    channel = bootstrap.channel
    engines: list[UcxEngine] = []
    unless_chosen = contextlib.ExitStack()

    def listen() -> dict[str, Any]:
        try:
            ucx.find_library()
        except OSError as error:
            return {"error": str(error), "absent": True}
        try:
            engine, listeners = ucx.open_engine(len(host_of))
        except OSError as error:
            return {"error": str(error)}
        engines.append(engine)
        unless_chosen.callback(engine.stop)
        return {"address": base64.b64encode(engine.address).decode(), "listeners": listeners}

    def greet() -> dict[str, Any]:
        engines[0].close_on_fork({address for offer in offers for address in offer["listeners"]})
        engines[0].introduce(channel.rank, [base64.b64decode(offer["address"]) for offer in offers])
        peer = _counterpart_on_next_host(channel.rank, host_of)
        try:
            _greet(channel, engines[0], peer, required)
        except (RuntimeError, TimeoutError) as error:
            return {"error": f"UCX cannot connect to {spell([channel.global_ranks[peer]])}: {error}"}
        return {}

    with unless_chosen:
        outcomes = offers = bootstrap.all_gather(listen)
        if not any("error" in offer for offer in offers):
            outcomes = bootstrap.all_gather(greet)
        errors = {rank: outcome["error"] for rank, outcome in enumerate(outcomes) if "error" in outcome}
        if not errors:
            unless_chosen.pop_all()
            return engines[0]
    if required:
        channel.raise_any(errors)
    if channel.rank == 0 and not all(offer.get("absent") for offer in offers):
        rank, error = next(iter(errors.items()))
        culprit = spell([channel.global_ranks[rank]])
        warnings.warn(
            f"myext: the hosts talk through Gloo, which is slower. On {culprit}, {error}", stacklevel=1
        )
    return None


def _counterpart_on_next_host(rank: int, host_of: Sequence[int]) -> int:
    """One connection for each rank tries every host's way in and out."""
    next_host = (host_of[rank] + 1) % (max(host_of) + 1)
    there = [other for other, host in enumerate(host_of) if host == next_host]
    return there[host_of[:rank].count(host_of[rank]) % len(there)]


def _greet(channel: BootstrapChannel, engine: "UcxEngine", peer: int, patient: bool) -> None:
    limit = channel.timeout.total_seconds() / 2  # Leaves the time to tell the others.
    limit = limit if patient else min(limit, _GREETING_SECONDS)
    start = time.monotonic()

    def answered(seconds: float) -> bool:
        if time.monotonic() - start > limit:
            raise TimeoutError(f"no answer within {limit:g} s")
        return engine.greet(peer, timedelta(seconds=seconds))

    channel.wait_for_all(answered)
