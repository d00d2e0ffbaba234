"""Finds the C++ module that matches the running torch, compiling it if there is none."""

import fcntl
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal

import torch

from torch_ext._backend.build.compiler import (
    BuildError,
    abi_tag,
    build_module,
    find_compiler,
    module_filename,
)
from torch_ext._backend.build.sources import Sources, source_root

_MODULE_NAME = "torch_ext._C"
_PACKAGE = Path(__file__).resolve().parents[2]
_load_lock = threading.Lock()


@dataclass(frozen=True)
class Build:
    """A compiled module: "prebuilt" when the package was installed, or "cached" at first use."""

    kind: Literal["prebuilt", "cached"]
    path: Path


def load() -> ModuleType:
    """Returns the C++ module. Raises `BuildError` if it has to be compiled and cannot be."""
    with _load_lock:
        if _MODULE_NAME not in sys.modules:
            sys.modules[_MODULE_NAME] = _import_from(ensure_built().path)
        return sys.modules[_MODULE_NAME]


def build_in_use() -> Build:
    """Says which build `load` returns."""
    path = Path(str(load().__file__))
    return Build("prebuilt" if path.parent == _PACKAGE else "cached", path)


def ensure_built() -> Build:
    """Returns the build for this torch and these sources, compiling it first if there is none."""
    sources = Sources(source_root())
    filename = module_filename(sources)
    if (_PACKAGE / filename).exists():
        return Build("prebuilt", _PACKAGE / filename)
    cached = _cache_folder() / filename
    if not cached.exists():
        try:
            _build_once(sources, cached)
        except OSError as error:
            raise BuildError(
                f"myext could not build its module in {cached.parent}: {error}. "
                "Set TORCH_EXTENSIONS_DIR to a folder that you can write to."
            ) from error
    return Build("cached", cached)


def _cache_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or f"{user_cache}/torch_extensions")
    # Nodes and containers with different C libraries may share a home folder.
    return root.expanduser().resolve() / "torch_ext" / f"{abi_tag()}-{''.join(platform.libc_ver())}"


def _build_once(sources: Sources, target: Path) -> None:
    find_compiler()  # Fail before announcing a build that cannot start.
    folder = target.parent
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The kernel releases it when its holder is killed.
        if target.exists():
            return
        # Some network file systems lock within a host only, so another host's scratch folder may be in use.
        prefix = f"scratch@{platform.node()}@"
        for abandoned in folder.glob(f"{prefix}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        notice = f"myext: compiling the C++ module for torch {torch.__version__} (once, a minute or two)"
        print(notice, file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as scratch:
            build_module(sources, target, objects=folder, scratch=Path(scratch))


def _import_from(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
