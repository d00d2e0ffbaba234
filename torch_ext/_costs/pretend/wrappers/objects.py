"""Object collectives. A FakeTensorMode would put their pickles in storage that holds no bytes."""

from collections.abc import Callable
from typing import Any

from torch.distributed import distributed_c10d as c10d

from torch_ext._compat.modes import unset_fake_temporarily
from torch_ext._compat.patch import Hooks
from torch_ext._costs.pretend.snapshot import Snapshot


def _pickle(snapshot: Snapshot, original: Callable, *args: Any, **kwargs: Any) -> Any:
    with unset_fake_temporarily():
        return original(*args, **kwargs)


PRETENCES: Hooks = {(c10d, "_object_to_tensor"): _pickle, (c10d, "_tensor_to_object"): _pickle}
