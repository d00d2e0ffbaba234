"""Runs clang-tidy on the build's own translation units and on the C++ tests, side by side.

File by file, every torch-facing source would parse torch's headers again.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_ext._backend.build.compiler import compile_flags
from torch_ext._backend.build.sources import UNITS, Sources

ROOT = Path(__file__).resolve().parent.parent
WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Wno-missing-field-initializers"]


def is_clean(source: Path) -> bool:
    flags = [flag for flag in compile_flags() if flag != "-fopenmp"]  # clang-tidy ships without omp.h.
    includes = [f"-I{ROOT / 'csrc'}", f"-I{ROOT}"]
    # The static analyzer takes many minutes over torch's headers, so it only looks at the core.
    checks = [] if source.stem.endswith("-core") else ["--checks=-clang-analyzer-*"]
    command = ["clang-tidy", "--quiet", *checks, str(source), "--", *flags, *WARNINGS, *includes]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def write_units() -> list[Path]:
    sources = Sources(ROOT / "csrc")
    folder = ROOT / "build" / "clang-tidy"
    folder.mkdir(parents=True, exist_ok=True)
    # The static analyzer looks into included .cpp files only from a file with "UnifiedSource" in its name.
    paths = [folder / f"UnifiedSource-{unit.name}.cpp" for unit in UNITS]
    for unit, path in zip(UNITS, paths, strict=True):
        path.write_text(sources.unity_source(unit))
    return paths


if __name__ == "__main__":
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        tests = [ROOT / "tests/stand_in/module.cpp", *sorted(ROOT.glob("tests/cpp/**/*.cpp"))]
        verdicts = list(pool.map(is_clean, [*write_units(), *tests]))
    sys.exit(0 if all(verdicts) else 1)
