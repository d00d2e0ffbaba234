"""Runs the examples in docstrings and Markdown pages, and compares the stub with the C++ module."""

import ast
import doctest
import inspect
import os
import re
import runpy
import sys
import textwrap
from pathlib import Path

import pytest

import torch_ext
from tests.integration.launch import run_as_torchrun
from tests.ranks import run_ranks
from tests.torchscript import needs_torchscript
from torch_ext._backend.build import loader

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
NEEDS_STACKS = re.compile(r"^(import|from) (accelerate|lightning|transformers)\b", re.MULTILINE)
NEEDS_TORCHSCRIPT = re.compile(r"torch\.jit\.trace\(|from fvcore")


def marks_of(code):
    needs = {NEEDS_STACKS: pytest.mark.stacks, NEEDS_TORCHSCRIPT: needs_torchscript}
    return [mark for pattern, mark in needs.items() if pattern.search(code)]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=marks_of(getattr(torch_ext, name).__doc__)) for name in torch_ext.__all__],
)
def test_a_public_name_has_an_example_that_works(name):
    def body(rank):
        public, report = getattr(torch_ext, name), []
        runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
        for test in doctest.DocTestFinder().find(public, globs={}):  # Examples must do their own imports.
            runner.run(test, out=report.append)
        assert not runner.failures, "".join(report)
        assert runner.tries, f"the docstring of {name} has no example"

    run_ranks(body, 1, backend=None)


def python_blocks():
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")]):
        text = page.read_text()
        for match in PYTHON_BLOCK.finditer(text):
            code, line = textwrap.dedent(match[2]), text.count("\n", 0, match.start()) + 1
            yield pytest.param(code, id=f"{page.name}:{line}", marks=marks_of(code))


def expects_a_launcher(code):
    return any(
        isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith("init_process_group")
        and "rank" not in (keyword.arg for keyword in node.keywords)
        for node in ast.walk(ast.parse(code))
    )


@pytest.mark.parametrize("code", list(python_blocks()))
def test_a_python_block_runs_as_a_script(code, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(code)

    def body(rank):
        os.chdir(tmp_path)
        sys.argv = [str(script)]
        runpy.run_path(str(script), run_name="__main__")

    if expects_a_launcher(code):
        run_as_torchrun(body, 2, timeout=300)
    else:
        run_ranks(body, 1, backend=None, timeout=300)


def definitions_in(node):
    return {each.name: each for each in node.body if isinstance(each, ast.ClassDef | ast.FunctionDef)}


def without_dunders(names):
    return {name for name in names if not name.startswith(("__", "_pybind11"))}


def test_the_stub_names_what_the_module_has():
    module = loader.load()
    stub = definitions_in(ast.parse((ROOT / "torch_ext/_C.pyi").read_text()))
    assert set(stub) == without_dunders(vars(module))
    for name, cls in inspect.getmembers(module, inspect.isclass):
        assert without_dunders(definitions_in(stub[name])) == without_dunders(vars(cls)), name


def test_type_checkers_see_every_public_name():
    tree = ast.parse(Path(torch_ext.__file__).read_text())
    exported = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname}
    assert exported == set(torch_ext.__all__)
