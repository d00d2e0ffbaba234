"""Real data: loaders run on real tensors, and weights that are loaded stay in their files."""

import functools
import os
import zipfile
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import collate

from torch_ext._compat import temporary
from torch_ext._compat.dispatch import outside_all_modes, tree_map_only
from torch_ext._compat.imports import when_imported
from torch_ext._compat.tensors import has_values, is_wrapper
from torch_ext._costs.plan import files, patching
from torch_ext._costs.plan.gpu.device import GPU, translated
from torch_ext._costs.plan.rank import Rank, active_rank
from torch_ext._costs.plan.source_lines import current_line

_FOR_GPU = "myext_is_for_gpu"
"""An attribute of a loaded storage."""


def _loading(rank: Rank, original: Callable, *args: Any, **kwargs: Any) -> Any:
    with temporary.attribute(rank.thread, "is_loading", True):
        return original(*args, **kwargs)


def _iterate(rank: Rank, original: Callable, loader: DataLoader) -> Any:
    """Pinning would take a thread, and a real GPU."""
    with temporary.attribute(loader, "pin_memory", False):
        return _loading(rank, original, loader)


def _collate(batch: list[Tensor], *, collate_fn_map: Any = None) -> Tensor:
    """In a worker torch stacks into shared memory, which only tensors with values can fill."""
    return collate.collate_tensor_fn(batch) if all(map(has_values, batch)) else torch.stack(batch)


def _load(rank: Rank, original: Callable, f: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(f, str | os.PathLike):
        f = files.as_the_plan_sees(f)
        kwargs = kwargs | {"mmap": True} if zipfile.is_zipfile(f) else kwargs
    return original(f, *args, **kwargs)


def _restore_location(rank: Rank, original: Callable, storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return original(storage, location)
    setattr(getattr(storage, "_untyped_storage", storage), _FOR_GPU, True)
    return storage


def _rebuild_tensor(rank: Rank, original: Callable, storage: Any, *args: Any) -> Tensor:
    with outside_all_modes():
        tensor = original(storage, *args)
    return tensor.cuda() if hasattr(storage._untyped_storage, _FOR_GPU) else tensor


class _Reader:
    """safetensors' file, or a slice in it. It reads into real tensors, which then go to the pretend GPU."""

    def __init__(self, real: Any, is_for_gpu: bool) -> None:
        self._real, self._is_for_gpu = real, is_for_gpu

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with outside_all_modes():
            result = getattr(self._real, name)(*args, **kwargs)
        if name in ("get_slice", "__enter__"):
            return _Reader(result, self._is_for_gpu)
        return tree_map_only(Tensor, Tensor.cuda, result) if self._is_for_gpu else result

    def __getattr__(self, name: str) -> Any:
        getattr(self._real, name)
        return functools.partial(self._call, name)

    __enter__ = functools.partialmethod(_call, "__enter__")
    __exit__ = functools.partialmethod(_call, "__exit__")
    __getitem__ = functools.partialmethod(_call, "__getitem__")


def _safe_open(
    original: Callable, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any
) -> _Reader:
    with outside_all_modes():
        return _Reader(original(filename, framework, "cpu", **kwargs), translated(device) == GPU)


def _outside_modes(rank: Rank, original: Callable, *args: Any, **kwargs: Any) -> Any:
    with outside_all_modes():
        return original(*args, **kwargs)


def _new_parameter(
    original: Callable, cls: type, data: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    if (rank := active_rank()) is None:
        return original(cls, data, *args, **kwargs)
    data = torch.empty(0) if data is None else data
    if not is_wrapper(type(data)):
        with outside_all_modes():
            data = rank.tensors.adopt_for_good(data, None)
    if data.is_floating_point() or data.is_complex():
        for block in rank.memory.blocks_of([data]):
            block.holds_weights, block.source, block.contents, block.guess = True, None, None, 1.0
    return original(cls, data, *args, **kwargs)


def _refuse_lazy(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"myext: the code at {current_line()} makes a lazy module, which no plan can fill. Give it its sizes"
    )


def install() -> None:
    patching.wrap(
        {
            (DataLoader, "__iter__"): _iterate,
            (dataloader._BaseDataLoaderIter, "__next__"): _loading,
            (torch, "load"): _load,
            (torch.serialization, "default_restore_location"): _restore_location,
            (torch._utils, "_rebuild_tensor"): _rebuild_tensor,
            (torch.UntypedStorage, "copy_"): _outside_modes,
        },
        active_rank,
    )
    when_imported("safetensors", lambda module: patching.wrap({(module, "safe_open"): _safe_open}))
    new = nn.Parameter.__new__
    patching.replace(nn.Parameter, "__new__", staticmethod(lambda *a, **k: _new_parameter(new, *a, **k)))
    for lazy in (nn.UninitializedParameter, nn.UninitializedBuffer):
        patching.replace(lazy, "__new__", staticmethod(_refuse_lazy))
    collate.default_collate_fn_map[Tensor] = _collate
