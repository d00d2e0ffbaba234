"""Remembers parts of an object, to put them back when a dry run ends."""

from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor

from torch_ext._compat.copies import keep_items
from torch_ext._compat.modes import modes_replaced
from torch_ext._graphs.calls.local import active_mode

_ABSENT = object()


class Snapshot(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._saved: dict[int, object] = {}

    def __contains__(self, wrapper: object) -> bool:
        return id(wrapper) in self._saved

    def is_new(self, wrapper: object) -> bool:
        """True the first time, when the caller has to save its state."""
        is_new = wrapper not in self
        self._saved[id(wrapper)] = wrapper
        return is_new

    def keep(self, owner: object, names: Iterable[str]) -> None:
        """These attributes get their values back, or go again. So do the items of lists, sets and dicts."""
        for name in names:
            value = vars(owner).get(name, _ABSENT)
            self.callback(_restore_attribute, owner, name, value)
            if isinstance(value, list | set | dict):
                keep_items(self, value)

    def keep_all(self, owner: object, *, but: Iterable[str] = ()) -> None:
        """Attributes that are added stay."""
        self.keep(owner, vars(owner).keys() - set(but))

    def keep_memory(self, tensor: Tensor) -> None:
        """FSDP frees gathered weights by resizing their storage, and gathers into it again."""
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage.device.type != "meta":
            with modes_replaced([]):  # On the host, since the model may fill most of its device.
                contents = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
            self.callback(_restore_contents, storage, contents)
        self.callback(storage.resize_, storage.nbytes())


def current_snapshot() -> Snapshot | None:
    return getattr(active_mode(), "snapshot", None)


def _restore_attribute(owner: object, name: str, value: object) -> None:
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value


def _restore_contents(storage: torch.UntypedStorage, contents: torch.UntypedStorage) -> None:
    with modes_replaced([]):
        storage.copy_(contents)


def require_same_size(shards: int, group_size: int) -> None:
    if shards != group_size:
        raise RuntimeError(
            f"myext: this model is sharded over {shards} ranks, but their group has {group_size} in this dry "
            "run. Leave out world_size, or build the model inside the dry run"
        )
