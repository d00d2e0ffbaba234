"""Each name of torch that we use belongs to the owner that we expect, and takes the arguments that we pass.

On a new torch, run this and test_patches.py first. A name in a branch for another version is listed here.
"""

import ast
import functools
import inspect
import pkgutil
import re
import textwrap

import pytest
import torch

from tests.owners import OF_OTHER_VERSIONS, OWNERS
from tests.sources import PACKAGE, imports_in, python_modules

ABSENT = object()


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name.strip("_").isidentifier()


def resolve(name):
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return ABSENT


def names_defined(tree, receivers=("self", "cls")):
    """Functions, classes, their fields, and the attributes of `receivers`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in receivers:
            yield node.attr
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id


@functools.cache
def members_of(owner):
    """Instances get most of theirs only when they are made, so the source of the class tells."""
    found = set(dir(owner))
    for base in getattr(owner, "__mro__", [owner] * inspect.isfunction(owner)):
        try:
            found.update(
                names_defined(ast.parse(textwrap.dedent(inspect.getsource(base))), ("self", "state"))
            )
        except (OSError, TypeError, SyntaxError):  # A class written in C++.
            continue
    return found


def why_call_fails(function, call):
    if any(isinstance(each, ast.Starred) for each in call.args) or any(
        not each.arg for each in call.keywords
    ):
        return None
    try:
        inspect.signature(function).bind(*call.args, **{each.arg: each for each in call.keywords})
    except ValueError:  # C++ shows no signature.
        return None
    except TypeError as error:
        return str(error)
    return None


def faults_in(path, tree, owners, ours=frozenset()):
    """A name written in full is looked up. A private attribute of a value must be one of `owners`' own."""
    imported = {local: name for _, name, local in imports_in(path, tree) if name.split(".")[0] == "torch"}
    imported |= {"torch": "torch"}
    owners = [owner for owner in map(resolve, owners) if owner is not ABSENT]
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    yield from (name for name in imported.values() if resolve(name) is ABSENT)
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute | ast.Name):
            continue
        head, *rest = (spelling := ast.unparse(node)).split(".")
        if head in imported and re.fullmatch(r"[\w.]+", spelling):
            candidates = [resolve(name := ".".join([imported[head], *rest]))]
            if candidates == [ABSENT] and not name.startswith(
                ("torch.ops.", "torch.distributed.group.WORLD.")
            ):
                yield name
        elif isinstance(node, ast.Attribute) and is_private(name := node.attr) and name not in ours:
            holders = [owner for owner in owners if name in members_of(owner) or hasattr(owner, name)]
            if not holders:
                yield name
            methods = [inspect.getattr_static(owner, name, None) for owner in holders]
            candidates = [functools.partial(each, None) for each in methods if inspect.isfunction(each)]
        else:
            continue
        whys = [why_call_fails(each, calls[node]) for each in candidates if node in calls and callable(each)]
        if whys and all(whys):
            yield f"{name}: {whys[0]}"


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("from torch._ops import Gone", "torch._ops.Gone"),
        ("import torch.distributed as dist; dist.ProcessGroup._gone", "torch.distributed.ProcessGroup._gone"),
        ("module._local_tensor", "_local_tensor"),  # DTensor has it, but no module does.
        ("from torch.utils._pytree import tree_leaves; tree_leaves()", "tree_leaves: missing"),
        ("module._get_name(1)", "_get_name: too many"),
    ],
)
def test_the_check_finds_a_wrong_owner_or_signature(source, fault):
    [found] = set(faults_in(PACKAGE, ast.parse(f"{source}\nmodule._parameters"), ["torch.nn.Module"]))
    assert fault in found


def test_this_torch_has_what_we_use():
    modules = list(python_modules())
    ours = {name for _, tree in modules for name in names_defined(tree)} | {
        "_getframe",
        "_exit",
        "_NativeDistModel",
    }  # Python's and ignite's.
    ours |= set(names_defined(ast.parse((PACKAGE / "_C.pyi").read_text())))
    version = tuple(map(int, torch.__version__.split(".")[:2]))
    excused = {name for name, has_it in OF_OTHER_VERSIONS.items() if not has_it(version)}
    faults = {
        f"{path}: {fault}"
        for path, tree in modules
        for fault in faults_in(path, tree, [*OWNERS[""], *OWNERS.get(path.as_posix(), ())], ours)
        if fault.partition(":")[0].rpartition(".")[2] not in excused
    }
    assert not faults, "\n".join(sorted(faults))
