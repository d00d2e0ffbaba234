"""Installs with pip into venvs that hold torch and nothing of ours. No index is reachable from them."""

import importlib.metadata
import json
import os
import sys
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.packaging.projects import copy_project, run
from torch_ext._backend.build import loader

pytestmark = pytest.mark.slow

FIRST_PROGRAM = """
import json, sys, torch, torch.distributed as dist
dist.init_process_group("myext", store=dist.HashStore(), rank=0, world_size=1)
gathered = [torch.zeros(2)]
dist.all_gather(gathered, torch.tensor([1.0, 2.0]))
dist.destroy_process_group()
print(json.dumps([gathered[0].tolist(), sys.modules["torch_ext"].__file__]))
"""


@pytest.fixture(scope="module")
def pip_settings(tmp_path_factory):
    """Offers pip only setuptools, so that asking for torch in a build environment fails."""
    folder = tmp_path_factory.mktemp("wheels")
    names = {distribution.name for distribution in importlib.metadata.distributions()}
    for name in {"setuptools", "wheel", "packaging"} & names:
        distribution = importlib.metadata.distribution(name)
        with zipfile.ZipFile(folder / f"{name}-{distribution.version}-py3-none-any.whl", "w") as wheel:
            for file in distribution.files:
                if file.suffix != ".pyc" and ".." not in file.parts:
                    wheel.write(file.locate(), str(file))
    return {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": folder, "PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": 1}


def make_venv(folder):
    """Returns a venv's interpreter, with links to all of this interpreter's packages but ours."""
    venv.create(folder / "venv", symlinks=True)
    (site_packages,) = folder.glob("venv/lib/python*/site-packages")
    for package in Path(torch.__file__).parents[1].iterdir():
        if "torch_ext" not in package.name and package.name != "__pycache__":
            (site_packages / package.name).symlink_to(package)
    return folder / "venv/bin/python"


def from_folder(project, settings):
    return project


def from_git(project, settings):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "--no-gpg-sign", "-m", "All")):
        run("git", *command, cwd=project)
    return f"git+file://{project}"


def from_wheel(project, settings):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", "dist", ".", cwd=project, **settings)
    return next(project.glob("dist/*-py3-none-any.whl"))


def from_sdist(project, settings):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", cwd=project)
    return next(project.glob("dist/*.tar.gz"))


PACKAGES = [from_sdist, from_folder, from_git, from_wheel]


@pytest.fixture(scope="module")
def installs(pip_settings, tmp_path_factory):
    """A future for each kind of package, since pip is slow and uses one core."""

    def install(package, folder):
        python, project = make_venv(folder), copy_project(folder / "project", stand_in=False)
        command = (python, "-m", "pip", "install", "--no-compile", package(project, pip_settings))
        log = run(*command, cwd=folder, **pip_settings).stdout
        project.rename(folder / "gone")
        return folder, python, log

    with ThreadPoolExecutor() as pool:
        yield {
            package: pool.submit(install, package, tmp_path_factory.mktemp("install")) for package in PACKAGES
        }


@pytest.mark.parametrize("package", PACKAGES)
def test_an_installed_copy_works_outside_the_checkout(package, installs):
    folder, python, log = installs[package].result()
    assert log.split("Successfully installed ")[1].split()[0].replace("_", "-").startswith("torch-ext-")
    assert "Uninstalling" not in log

    # With no compiler, only shipped sources identical to the checkout's find its cached build.
    if loader.ensure_built().kind == "prebuilt":
        pytest.skip("the checkout was built in place, so there is no cached build to share")
    result = run(python, "-c", FIRST_PROGRAM, cwd=folder, CXX="no-such-compiler")
    gathered, location = json.loads(result.stdout)
    assert gathered == [1.0, 2.0]
    assert Path(location).is_relative_to(folder / "venv")
    assert Path(location).with_name("py.typed").exists()


def test_a_module_is_prebuilt_where_torch_is_visible_and_serves_only_that_torch(pip_settings, tmp_path):
    python, project = make_venv(tmp_path), copy_project(tmp_path / "project", stand_in=True)
    run(python, "-m", "pip", "install", "--no-build-isolation", project, cwd=tmp_path, **pip_settings)

    def load(prologue, **variables):
        program = (
            f"{prologue}; from torch_ext._backend.build.loader import build_in_use, load;"
            "print(load().answer, build_in_use().kind)"
        )
        return run(python, "-c", program, cwd=tmp_path, TORCH_EXTENSIONS_DIR=tmp_path / "cache", **variables)

    assert load("pass", CXX="no-such-compiler").stdout == "42 prebuilt\n"
    assert load("import torch; torch.version.git_version = 'upgraded'").stdout == "42 cached\n"
