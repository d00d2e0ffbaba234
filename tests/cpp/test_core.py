"""Builds the torch-free core with the C++ tests in this folder, and runs each under the sanitizers."""

import os
import platform
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from torch_ext._backend.build.sources import UNITS

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
CORE = [
    *(path for folder in UNITS[-1].folders for path in sorted((CSRC / folder).glob("*.cpp"))),
    CSRC / "runtime" / "callbacks.cpp",
    CSRC / "runtime" / "queue.cpp",
]
ALL_TESTS = sorted(HERE.glob("*_test.cpp"))
# The tests of kernels, stores and matching have one thread.
TESTS_OF = {
    "thread": [
        path for path in ALL_TESTS if path.stem not in ("kernels_test", "stores_test", "tag_matcher_test")
    ],
    "address,undefined": ALL_TESTS,
}
FLAGS = ["-std=c++20", "-g1", "-ffp-contract=off", "-fno-sanitize-recover=all", "-pthread"]
KERNELS = CSRC / "kernels" / "reduction.cpp"


def build(sanitizer, folder):
    sources = [
        path
        for path in (*CORE, *TESTS_OF[sanitizer], HERE / "futex.cpp", HERE / "main.cpp")
        if path != KERNELS
    ]
    (folder / "unit.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    compiler = [os.environ.get("CXX", "c++"), *FLAGS, f"-fsanitize={sanitizer}", f"-I{CSRC}"]
    compiler += ["-isystem", Path(torch.__file__).parent / "include"]
    # The kernels only get their instruction sets by inlining. The rest compiles far faster without.
    link = ["-Og", "unit.cpp", "kernels.o", "-Wl,--wrap=syscall", "-o", "tests"]
    for step in (["-O1", "-c", KERNELS, "-o", "kernels.o"], link):
        done = subprocess.run([*compiler, *step], cwd=folder, capture_output=True, text=True, timeout=280)
        assert done.returncode == 0, done.stderr
    return folder / "tests"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("core") for _ in TESTS_OF]
    with ThreadPoolExecutor() as pool:
        return dict(zip(TESTS_OF, pool.map(build, TESTS_OF, folders), strict=True))


@pytest.mark.parametrize(
    ("sanitizer", "name"),
    [
        (sanitizer, name)
        for sanitizer, paths in TESTS_OF.items()
        for path in paths
        for name in re.findall(r"^TEST\((\w+)\)", path.read_text(), re.MULTILINE)
        if platform.machine() == "x86_64" or not name.startswith("x86_")
    ],
)
def test_core(programs, sanitizer, name):
    done = subprocess.run(
        [programs[sanitizer], name],
        env={**os.environ, "TSAN_OPTIONS": "halt_on_error=1", "UBSAN_OPTIONS": "print_stacktrace=1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
