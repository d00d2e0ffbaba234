"""torch's private names are used only in torch_ext/_compat, and this torch has all of them."""

import ast
import gc
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch

from tests.sources import PACKAGE, imports_in, python_modules

BRANCHING = ("fsdp2.py", "pipelining.py")  # Each version has only some of their names; checked on 2.13.
FROM_2_15 = ("_parent_group",)  # In a branch that 2.13 does not take.


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name.strip("_").isidentifier()


def own_names(tree):
    """What a module defines itself: functions, classes and the attributes of `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


NATIVE_NAMES = set(own_names(ast.parse((PACKAGE / "_C.pyi").read_text())))


def private_names_in(path, tree):
    """Yields the line and spelling of each private name that is neither ours nor Python's."""
    own = {*own_names(tree), *NATIVE_NAMES, "_getframe"}
    for line, name, _ in imports_in(path, tree):
        if name.startswith("torch.") and any(map(is_private, name.split("."))):
            yield line, name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own:
            yield node.lineno, ast.unparse(node)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch\.[\w.]+|\w+::\w+", str(node.value)):
            if any(map(is_private, re.split(r"\.|::", node.value))):
                yield node.lineno, node.value
        elif isinstance(node, ast.Call) and len(node.args) > 1 and isinstance(node.args[1], ast.Constant):
            name = str(node.args[1].value)  # As in getattr.
            if is_private(name) and name not in own:
                yield node.lineno, name


@pytest.mark.parametrize(
    "source",
    [
        "from torch._ops import OpOverload",
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "torch._C.Value",
        "group._get_backend(device)",
        "hasattr(tensor, '_local_tensor')",
        "import_module('torch.distributed._functional_collectives')",
    ],
)
def test_the_search_finds_each_way_to_use_a_private_name(source):
    assert list(private_names_in(Path("module.py"), ast.parse(source)))


def test_private_names_of_torch_are_used_only_in_compat():
    found = [
        f"{path}:{line} uses {name}"
        for path, tree in python_modules()
        if path.parts[0] != "_compat"
        for line, name in private_names_in(path, tree)
    ]
    assert found == []


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def texts_of_torch():
    """The names of its ops and of the members of its C++ classes, and its Python files."""
    yield " ".join(torch._C._dispatch_get_all_op_names())
    classes = [each for each in gc.get_objects() if type(each) is type(torch.distributed.Work)]
    yield " ".join(name for each in classes for name in vars(each))
    for pattern in ("*.pyi", "*.py"):
        for file in Path(torch.__file__).parent.rglob(pattern):
            yield file.read_text(errors="replace")


def has_word(text, word):
    return word in text and re.search(rf"\b{word}\b", text)


def test_this_torch_has_every_name_that_compat_uses():
    """A name written in full is looked up. An attribute of some value must be one that torch mentions."""
    importlib.import_module("torch.distributed._functional_collectives")  # It defines an op.
    missing, attributes = [], {}
    for path, tree in python_modules():
        if path.parts[0] != "_compat" or (
            not torch.__version__.startswith("2.13.") and path.name in BRANCHING
        ):
            continue
        imported = {local: name for _, name, local in imports_in(path, tree) if name.split(".")[0] == "torch"}
        missing += [f"{path}: {name}" for name in imported.values() if not exists(name)]
        for _, spelling in private_names_in(path, tree):
            head, *rest = spelling.split(".")
            if head in imported and all(part.isidentifier() for part in rest):
                if not exists(name := ".".join([imported[head], *rest])):
                    missing.append(f"{path}: {name}")
            elif (name := re.split(r"\.|::", spelling)[-1]) not in FROM_2_15:
                attributes[name] = path

    for text in texts_of_torch():
        attributes = {name: path for name, path in attributes.items() if not has_word(text, name)}
    assert [*missing, *(f"{path}: {name}" for name, path in attributes.items())] == []
