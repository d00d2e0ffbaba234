"""Imports point up a list of layers, never down."""

import graphlib
import re

from tests.sources import ROOT, imports_in, python_modules

PYTHON_LAYERS = (
    "_text",
    "_compat",
    "_backend",
    "_graphs",
    "_costs",
    "flops",
    "torchft",
    "_cli",
    "__main__",
)
CPP_LAYERS = (
    "common",
    "os",
    "control",
    "kernels",
    "algorithms",
    "p2p",
    "op",
    "transport",
    "runtime",
    "c10d",
    "python",
)
CSRC = ROOT / "csrc"
CPP_FILES = {
    path.relative_to(CSRC).as_posix(): path.read_text() for path in CSRC.rglob("*") if path.is_file()
}


def includes(pattern):
    """Each file with each of its includes that matches, in its quotes or brackets."""
    found = [
        (name, include)
        for name, text in CPP_FILES.items()
        for include in re.findall(rf"^#include ({pattern})", text, re.MULTILINE)
    ]
    assert found
    return found


def layer(name):
    return CPP_LAYERS.index(name.strip('"').split("/")[0])


def test_cpp_includes_point_only_up_the_list():
    assert [pair for pair in includes('".*"') if layer(pair[1]) > layer(pair[0])] == []


def test_only_the_table_of_routes_and_the_set_up_of_engines_know_the_transports():
    users = {name for name, include in includes('"transport/.*/') if not name.startswith(include[1:])}
    assert users == {"runtime/routes.cpp", "python/network.cpp"}


def test_torch_and_python_stay_in_their_layers():
    assert min(layer(name) for name, _ in includes("<(?:ATen|c10|torch/(?!headeronly))")) == layer("op")
    assert {layer(name) for name, _ in includes("<(?:Python|pybind11|torch/csrc/.*py)")} == {layer("python")}
    naming_c10d = {name.split("/")[0] for name, text in CPP_FILES.items() if "c10d::" in text}
    assert naming_c10d == {"transport", "c10d", "python"}
    assert [name for name, text in CPP_FILES.items() if "TORCH_VERSION" in text] == ["c10d/compat.h"]


def python_imports():
    """By module, the modules of the package that it imports, wherever it does so."""
    trees = {
        ".".join(("torch_ext", *path.with_suffix("").parts)): (path, tree) for path, tree in python_modules()
    }
    trees = {name.removesuffix(".__init__"): source for name, source in trees.items()}

    def module_of(name):
        return name if name in trees else name.rpartition(".")[0]

    return {
        module: {module_of(name) for _, name, _ in imports_in(*source)} & trees.keys() - {module, "torch_ext"}
        for module, source in trees.items()
        if module
        != "torch_ext"  # It names the public objects for type checkers, and imports each on first use.
    }


def test_python_imports_point_only_up_the_list():
    def depth(module):
        return PYTHON_LAYERS.index(module.split(".")[1])

    imports = python_imports()
    assert [(user, used) for user in imports for used in imports[user] if depth(used) > depth(user)] == []


def test_no_python_import_goes_in_a_circle():
    graphlib.TopologicalSorter(python_imports()).prepare()
