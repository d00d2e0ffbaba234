"""Compiles the C++ module for the running torch, with nothing but a C++ compiler."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from torch_ext._backend.build.sources import UNITS, Sources, Unit, digest

OLDEST_TORCH = "2.11"
_TORCH_ROOT = Path(torch.__file__).parent
_COMPILE_FLAGS = (
    "-std=c++20",
    "-fPIC",
    "-fopenmp",  # at::parallel_for is inlined, and runs on one thread without it.
    "-fvisibility=hidden",
    "-ffp-contract=off",  # Fused multiply-adds would make a result's bits depend on the vector width.
    "-DNDEBUG",
    "-DTORCH_EXTENSION_NAME=_C",
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
)
_LINK_FLAGS = ("-shared", "-fopenmp", "-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python")


class BuildError(RuntimeError):
    """The C++ module could not be compiled."""


def abi_tag() -> str:
    """Names the torch build and Python ABI. A module built for another may import, then corrupt memory."""
    # A torch built from source may keep its version and change its devices, so those count too.
    build = digest([torch.version.git_version, torch.version.cuda, torch.version.hip, torch.version.debug])
    return f"torch{torch.__version__}-{build[:8]}-{sysconfig.get_config_var('SOABI')}"


def module_filename(sources: Sources) -> str:
    """The module's name for exactly this torch, Python and source; ``import`` cannot pick it up."""
    return f"_C-{digest([abi_tag(), _LINK_FLAGS, *(_object_filename(sources, unit) for unit in UNITS)])}.so"


def compile_flags() -> list[str]:
    """The flags that all units share, apart from the include path of the sources themselves."""
    include = _TORCH_ROOT / "include"
    folders = [include, include / "torch/csrc/api/include", sysconfig.get_path("include")]
    return [*_COMPILE_FLAGS, *(f"-isystem{folder}" for folder in folders)]


def find_compiler() -> list[str]:
    """Returns the compiler's command, having checked all else that a build needs."""
    if torch.__version__ < f"{OLDEST_TORCH}.0.dev0":
        raise BuildError(f"myext needs torch {OLDEST_TORCH} or newer, but found {torch.__version__}")
    command = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    if not shutil.which(command[0]):
        raise BuildError(
            f"myext needs a C++ compiler to build its module, and {command[0]!r} was not found. Install g++ "
            "(`apt install g++` or `dnf install gcc-c++`), or set CXX to a C++20 compiler."
        )
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.exists():
        raise BuildError(
            f"myext needs Python's headers to build its module, and {header} is missing. Install them "
            "(`apt install python3-dev` or `dnf install python3-devel`)."
        )
    return command


def build_module(sources: Sources, target: Path, *, objects: Path, scratch: Path) -> None:
    """Compiles `sources` in the empty folder `scratch`, and moves the finished module to `target`.

    `objects` keeps each unit's latest object file, so that an edit recompiles only the units it touches.
    All three must be on one file system: files appear by rename, so a killed build leaves none half written.
    """
    compiler = find_compiler()
    sources.write(scratch / "csrc")

    def compile_unit(unit: Unit) -> Path:
        kept = objects / _object_filename(sources, unit)
        if not kept.exists():
            source, output = f"{unit.name}.cpp", f"{unit.name}.o"
            (scratch / source).write_text(sources.unity_source(unit))
            _run([*compiler, *compile_flags(), *unit.flags, "-Icsrc", "-c", source, "-o", output], scratch)
            for outdated in objects.glob(f"{unit.name}-*.o"):
                outdated.unlink(missing_ok=True)
            (scratch / output).replace(kept)
        return kept.resolve()

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        inputs = [str(path) for path in pool.map(compile_unit, UNITS)]
    _run([*compiler, *inputs, f"-L{_TORCH_ROOT / 'lib'}", *_LINK_FLAGS, "-o", "_C.so"], scratch)
    (scratch / "_C.so").replace(target)


def _object_filename(sources: Sources, unit: Unit) -> str:
    return f"{unit.name}-{digest([abi_tag(), _COMPILE_FLAGS, sources.digest(unit)])}.o"


def _run(command: list[str], folder: Path) -> None:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise BuildError(
            f"myext could not compile its module: {command[0]} exited with status {result.returncode} "
            f"(it needs g++ 11 or newer, and 2 GB of memory)\n{shlex.join(command)}\n{result.stderr}"
        )
