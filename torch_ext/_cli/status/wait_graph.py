"""Follows who waits for whom, to the ranks at the root or around a cycle."""

from collections.abc import Mapping, Sequence

from torch_ext._cli.status.model import Wait

WaitsByRank = Mapping[int, Sequence[Wait]]
"""Only has ranks that wait."""


def awaited_by(waits: Sequence[Wait]) -> set[int]:
    return {rank for wait in waits for rank in wait.awaited}


def find_roots(waits: WaitsByRank) -> list[int]:
    """A rank that waits for nobody that can be named, as in a transfer, is as far as the chain leads."""
    awaited = set().union(*map(awaited_by, waits.values()))
    return sorted(awaited - waits.keys()) or sorted(rank for rank in awaited if not awaited_by(waits[rank]))


def find_cycle(waits: WaitsByRank) -> list[int]:
    """Empty unless some ranks can never go on, whatever the others do. It starts at its lowest rank."""
    trapped = set(waits)

    def may_end(wait: Wait) -> bool:
        if wait.in_transit:
            return True
        return not trapped.issuperset(wait.awaited) if wait.any_source else trapped.isdisjoint(wait.awaited)

    # Of several waits it is not known which one the program needs first.
    while released := [rank for rank in trapped if any(map(may_end, waits[rank]))]:
        trapped.difference_update(released)
    place_in_path: dict[int, int] = {}
    rank = min(trapped, default=None)
    while rank is not None and rank not in place_in_path:
        place_in_path[rank] = len(place_in_path)
        rank = min(awaited_by(waits[rank]) & trapped, default=None)
    if rank is None:
        return []
    cycle = list(place_in_path)[place_in_path[rank] :]
    lowest = cycle.index(min(cycle))
    return cycle[lowest:] + cycle[:lowest]
