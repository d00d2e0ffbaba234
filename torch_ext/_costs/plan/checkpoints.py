"""Checkpoints go to the plan's scratch folder, or nowhere: their tensors would be fake."""

import concurrent.futures
import functools
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict_saver

from torch_ext._compat.imports import when_imported
from torch_ext._costs.plan import files, patching
from torch_ext._graphs.calls.work import FinishedFuture


def _diverted(path: Any) -> str:
    files.note_checkpoint_in(os.path.dirname(os.path.abspath(path)))
    return files.diverted(path)


def _save(original: Callable, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """The plan's ranks can still load it."""
    if isinstance(f, str | os.PathLike):
        f = _diverted(f)
    elif not isinstance(f, io.BytesIO):
        try:
            descriptor = f.fileno()
        except (AttributeError, OSError):
            return  # It may lead to another machine.
        files.divert_open_file(descriptor)
    original(obj, f, *args, **kwargs)


def _open_archive(original: Callable, f: Any) -> Any:
    """For a reference to torch.save that was taken before the plan."""
    return original(files.diverted(f) if isinstance(f, str | os.PathLike) else f)


def _skip(original: Callable, saved: Any, *args: Any, **kwargs: Any) -> None:
    """For a function whose second argument names the file. Programs go on to rename it."""
    path = args[0] if args else next(kwargs[key] for key in ("f", "filename") if key in kwargs)
    if isinstance(path, str | os.PathLike):
        open(_diverted(path), "wb").close()


def _save_for_lightning(original: Callable, state: Any, filepath: Any) -> None:
    if "://" not in os.fspath(filepath):
        torch.save(state, filepath)


class _NoWriter(checkpoint.StorageWriter):
    """With it the ranks still agree on what each would write, so a save by only some of them is found."""

    def reset(self, *args: Any, **kwargs: Any) -> None:
        pass

    set_up_storage_writer = finish = reset

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    def write_data(self, plan: Any, planner: Any) -> torch.futures.Future:
        return FinishedFuture([])

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


def _save_distributed(
    original: Callable, state_dict: Any, storage_writer: Any, *args: Any, **kwargs: Any
) -> Any:
    if path := getattr(storage_writer, "path", None):
        files.left_alone[os.path.abspath(path)] = None
        files.note_checkpoint_in(os.path.abspath(path))
    return original(state_dict, _NoWriter(), *args, **kwargs)


def _save_now(original: Callable, state_dict: Any, **kwargs: Any) -> concurrent.futures.Future:
    future: concurrent.futures.Future = concurrent.futures.Future()
    shared = ("checkpoint_id", "storage_writer", "planner", "process_group", "no_dist", "use_collectives")
    future.set_result(checkpoint.save(state_dict, **{key: kwargs[key] for key in shared if key in kwargs}))
    future.staging_completion = future.upload_completion = future  # type: ignore[attr-defined]
    return future


def _save_tokenizer(original: Callable, tokenizer: Any, path: str, pretty: bool = True) -> None:
    """Through Python, where the plan sees it."""
    Path(path).write_text(tokenizer.to_str(pretty), encoding="utf-8")


def _wrap_in(hooks: dict[str, Callable[..., Any]], module: Any) -> None:
    patching.wrap({(module, name): hook for name, hook in hooks.items()})


def install() -> None:
    patching.wrap(
        {
            (torch.serialization, "_open_zipfile_writer"): _open_archive,
            (torch, "save"): _save,
            (torch.jit, "save"): _skip,
            (torch.jit.ScriptModule, "save"): _skip,
            (torch.export, "save"): _skip,
            (state_dict_saver, "_save_state_dict"): _save_distributed,
            (state_dict_saver, "async_save"): _save_now,
        }
    )
    libraries: dict[str, dict[str, Callable[..., Any]]] = {
        "safetensors.torch": dict.fromkeys(("save_model", "save_file", "serialize_file"), _skip)
        | {"save": lambda *_, **__: b""},
        "safetensors.numpy": {"save_file": _skip},
        "lightning.fabric.utilities.cloud_io": {"_atomic_save": _save_for_lightning},
        "lightning_fabric.utilities.cloud_io": {"_atomic_save": _save_for_lightning},
    }
    for module, hooks in libraries.items():
        when_imported(module, functools.partial(_wrap_in, hooks))
    when_imported("tokenizers", lambda module: _wrap_in({"save": _save_tokenizer}, module.Tokenizer))
