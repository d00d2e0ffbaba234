"""Copies of the project, and interpreters to install them into.

This folder has no __init__.py: as a regular package it would hide `packaging` from a script in tests/.
"""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Compiles in a second, where the real sources take a minute.
_STAND_IN = {
    "common/answer.h": "int answer();\n",
    "common/answer.cpp": '#include "common/answer.h"\nint answer() { return 42; }\n',
    "python/module.cpp": """\
#include <Python.h>
#include "common/answer.h"
PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", answer());
  return module;
}
""",
}


def copy_project(target, *, stand_in):
    ignore = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "torch_ext", target / "torch_ext", ignore=ignore)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in"):
        shutil.copy(ROOT / name, target)
    if not stand_in:
        shutil.copytree(ROOT / "csrc", target / "csrc")
        return target
    for name, text in _STAND_IN.items():
        (target / "csrc" / name).parent.mkdir(parents=True, exist_ok=True)
        (target / "csrc" / name).write_text(text)
    return target


def start(*command, cwd, **variables):
    """Starts a process that cannot see this checkout through PYTHONPATH, in a process group of its own."""
    environment = {**os.environ, "PYTHONPATH": "", **{name: str(value) for name, value in variables.items()}}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, env=environment, text=True, start_new_session=True, **pipes)


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, f"{process.args}\n{output}\n{errors}"
    return subprocess.CompletedProcess(process.args, status, output, errors)


def run(*command, cwd, status=0, **variables):
    return finish(start(*command, cwd=cwd, **variables), status)
