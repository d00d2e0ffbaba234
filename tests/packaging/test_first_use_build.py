import os
import signal
import sys
import sysconfig
import time

import pytest
import torch

from tests.packaging.projects import copy_project, finish, run, start
from torch_ext._backend.build import compiler, loader
from torch_ext._backend.build.sources import UNITS, Sources, source_root

NOTICE = "myext: compiling the C++ module"
LOAD = (sys.executable, "-c", "from torch_ext._backend.build import loader; print(loader.load().answer)")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A stand-in checkout with an empty cache, for this process and for those started in it."""
    project = copy_project(tmp_path / "a checkout", stand_in=True)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "a cache"))
    monkeypatch.setattr(loader, "source_root", lambda: project / "csrc")
    return project


def wrap_compiler(tmp_path, prologue):
    script = tmp_path / "compiler"
    script.write_text(f'#!/bin/sh\n{prologue}\nexec {os.environ.get("CXX", "g++")} "$@"\n')
    script.chmod(0o755)
    return str(script)


@pytest.mark.slow
def test_ranks_that_start_together_compile_once_and_later_ones_need_no_compiler(project, tmp_path):
    # The pause keeps the build going until all ranks have found the cache empty.
    wrapper = wrap_compiler(tmp_path, f"echo >> '{tmp_path}/calls'; sleep 1")
    ranks = [finish(process) for process in [start(*LOAD, cwd=project, CXX=wrapper) for _ in range(3)]]
    assert [rank.stdout for rank in ranks] == ["42\n"] * 3
    assert sum(rank.stderr.count(NOTICE) for rank in ranks) == 1
    assert (tmp_path / "calls").read_text().count("\n") == len(UNITS) + 1

    later = run(sys.executable, "-m", "torch_ext", "build", cwd=project, CXX="no-such-compiler")
    assert f"(cached): {tmp_path / 'a cache'}" in later.stdout
    assert NOTICE not in later.stderr


@pytest.mark.slow
def test_a_build_killed_while_linking_neither_blocks_nor_spoils_the_next(project, tmp_path):
    linking = tmp_path / "linking"
    stall = f"""case "$*" in *-shared*) echo half > _C.so; touch '{linking}'; sleep 300;; esac"""
    victim = start(*LOAD, cwd=project, CXX=wrap_compiler(tmp_path, stall))
    try:
        while not linking.exists():
            assert victim.poll() is None, victim.communicate()
            time.sleep(0.05)
        victim.kill()  # Its compiler lives on, and must not hold the lock.
        victim.communicate()
        assert run(*LOAD, cwd=project).stdout == "42\n"
    finally:
        os.killpg(victim.pid, signal.SIGKILL)
    assert [path for path in loader.ensure_built().path.parent.iterdir() if path.is_dir()] == []


@pytest.mark.parametrize(
    ("edited", "recompiled"),
    [("common/answer.cpp", ["core"]), ("common/answer.h", sorted(unit.name for unit in UNITS))],
)
def test_an_edit_recompiles_the_units_it_touches(project, tmp_path, monkeypatch, edited, recompiled):
    before = loader.ensure_built()
    with open(project / "csrc" / edited, "a") as source:
        source.write("int question();\n")
    monkeypatch.setenv("CXX", wrap_compiler(tmp_path, f"""echo "$*" >> '{tmp_path}/calls'"""))
    assert loader.ensure_built().path != before.path
    words = (tmp_path / "calls").read_text().split()
    assert sorted(word.removesuffix(".cpp") for word in words if word.endswith(".cpp")) == recompiled


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "__version__", "2.99.0"),
        (torch.version, "git_version", "0" * 40),
        (torch.version, "hip", "99.0"),
        (sysconfig, "get_config_var", lambda name: "cpython-399"),
    ],
    ids=["version", "commit", "devices", "python"],
)
def test_another_torch_or_python_never_gets_the_same_module(monkeypatch, owner, name, value):
    sources = Sources(source_root())
    before = compiler.module_filename(sources)
    monkeypatch.setattr(owner, name, value)
    assert compiler.module_filename(sources) != before


def test_every_source_file_belongs_to_one_unit():
    units = "".join(Sources(source_root()).unity_source(unit) for unit in UNITS)
    on_disk = [f'#include "{path.relative_to(source_root())}"' for path in source_root().rglob("*.cpp")]
    assert sorted(units.splitlines()) == sorted(on_disk)


def test_a_missing_compiler_says_what_to_install(project):
    result = run(sys.executable, "-m", "torch_ext", "build", cwd=project, status=1, CXX="", PATH=project)
    assert "apt install g++" in result.stderr
    assert "Traceback" not in result.stderr


def test_missing_python_headers_say_what_to_install(project, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(project))
    with pytest.raises(compiler.BuildError, match="apt install python3-dev"):
        loader.ensure_built()


def test_an_old_torch_is_refused(project, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1+cpu"))
    with pytest.raises(compiler.BuildError, match=r"needs torch 2\.11 or newer, but found 2\.9\.1"):
        loader.ensure_built()


def test_a_compile_error_shows_the_compilers_message(project):
    (project / "csrc/common/broken.cpp").write_text("#error out of order\n")
    with pytest.raises(compiler.BuildError, match=r"csrc/common/broken\.cpp:1:.*out of order"):
        loader.ensure_built()


def test_an_unusable_cache_folder_names_the_setting(project, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(project / "setup.py"))
    with pytest.raises(compiler.BuildError, match="Set TORCH_EXTENSIONS_DIR"):
        loader.ensure_built()
