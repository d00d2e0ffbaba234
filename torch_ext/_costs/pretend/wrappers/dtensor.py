"""What DTensor keeps for the whole process."""

from torch.distributed.tensor import _random, _redistribute, debug

from torch_ext._costs.pretend.snapshot import Snapshot


def save_caches(snapshot: Snapshot) -> None:
    """Cached plans hold a mesh, and are found by any equal one, though its rank or its groups may differ."""
    clear_caches()
    snapshot.callback(clear_caches)
    snapshot.keep(_random, ["_rng_tracker"])  # Making it broadcasts a seed.


def clear_caches() -> None:
    debug._clear_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()
