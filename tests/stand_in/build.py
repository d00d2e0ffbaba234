"""Compiles the stand-in's C++ module, once for each torch and state of its sources."""

import fcntl
import functools
import importlib.util
import subprocess
from pathlib import Path

import torch

from torch_ext._backend.build.compiler import abi_tag, compile_flags, find_compiler
from torch_ext._backend.build.sources import digest

_FOLDER = Path(__file__).resolve().parent
_LIBRARIES = [f"-L{Path(torch.__file__).parent / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]


def ensure_built():
    sources = sorted([*_FOLDER.glob("*.h"), *_FOLDER.glob("*.cpp")])
    version = digest([abi_tag(), compile_flags(), *(source.read_bytes() for source in sources)])
    target = _FOLDER.parents[1] / "build" / "stand_in" / f"{version}.so"
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target.with_name("lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            partial = target.with_name("partial")
            command = [*find_compiler(), *compile_flags(), "-shared", _FOLDER / "module.cpp", *_LIBRARIES]
            subprocess.run([*command, "-o", partial], check=True)
            partial.replace(target)
    return target


@functools.cache
def native():
    """The module. Loading it changes torch for good, so only a rank does."""
    spec = importlib.util.spec_from_file_location("_stand_in", ensure_built())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
