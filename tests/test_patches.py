"""The table of patches is true, and each patch fits the function that it replaces."""

import inspect
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torch_ext
from tests.ranks import init_group, run_ranks
from tests.torchscript import HAS_TORCHSCRIPT
from torch_ext._backend.survival import shrink_group
from torch_ext._compat import patch
from torch_ext._compat.patch import Patch
from torch_ext._compat.patch_table import TABLE


class Owner:
    def method(self):
        return "original"


def adding(word):
    return Patch.wrapping(Owner, "method", lambda original, self: f"{word} {original(self)}")


def test_patches_of_one_name_may_end_in_any_order():
    original, first, second = Owner.method, adding("first"), adding("second")
    first.apply()
    second.apply()
    assert Owner().method() == "second first original"
    first.undo()
    assert Owner().method() == "second original"
    second.undo()
    assert Owner.method is original


def test_a_patch_lasts_until_its_last_user_leaves_and_an_inherited_name_goes_again():
    class Heir(Owner):
        pass

    shared = Patch.wrapping(Heir, "method", lambda word, original, self: word, gate=lambda: "gated")
    with shared:
        with shared:
            pass
        assert (Heir().method(), Owner().method()) == ("gated", "original")
    assert "method" not in vars(Heir)


def misfit(hook, skipped, function):
    """Why `hook` cannot take what callers may pass to `function`, if it cannot."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # C++ shows none.
        return None
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if len(named) < len(parameters) and len(named) < 2:  # It only passes its arguments on.
        return None
    for passed in (named, [each for each in named if each.default is each.empty]):
        positional = [None] * (skipped + sum(each.kind is not each.KEYWORD_ONLY for each in passed))
        try:
            inspect.signature(hook).bind(
                *positional, **{e.name: None for e in passed if e.kind is e.KEYWORD_ONLY}
            )
        except TypeError as error:
            return str(error)
    return None


def test_a_misfit_is_found():
    assert misfit(lambda original, a: 0, 1, lambda a, b=0: 0) == "too many positional arguments"
    assert misfit(lambda original, a, b: 0, 1, lambda a, b=0: 0).startswith("missing")
    assert misfit(lambda original, a, *rest: 0, 1, lambda a, b=0: 0) is None


def use_everything(rank):
    applied, misfits, apply, wrapping = [*patch.in_force], [], Patch.apply, Patch.wrapping
    Patch.apply = Patch.__enter__ = lambda self: applied.append(self) or apply(self)

    def checked(owner, name, hook, gate=None):
        if why := misfit(hook, 2 if gate else 1, getattr(owner, name)):
            misfits.append(f"{owner.__name__}.{name}: {why}")
        return wrapping(owner, name, hook, gate)

    def shared(x):
        dist.broadcast(x := x * 2, 0)
        return x

    Patch.wrapping = checked
    init_group(0, 1, "gloo")
    torch.compile(shared, fullgraph=True, backend="aot_eager")(torch.ones(2))
    __import__("torch._inductor.compile_fx")
    __import__("torch.distributed.nn.functional")
    if HAS_TORCHSCRIPT:
        with torch_ext.trace_options(inline_functions=True):
            torch.jit.trace(shared, torch.ones(2))
        torch.jit._get_trace_graph(shared, torch.ones(2))  # As fvcore does.
        torch.jit._get_trace_graph(shared, torch.ones(2))
    shrink_group._patch_torch()
    lasting = list(patch.in_force)
    torch_ext.analyze(torch.nn.Linear(2, 2), torch.ones(2))
    with torch_ext.dry_run(world_size=2):
        shared(torch.ones(2))
    torch_ext.analyze(torch.nn.ReLU(), torch.ones(2))
    assert sys.modules["torch_ext._graphs.adapters"]._failures == {}
    assert patch.in_force == lasting
    unlisted = {
        f"{each.owner.__name__}.{each.name}" for each in applied if not any(row.covers(each) for row in TABLE)
    }
    return unlisted, [row.when for row in TABLE if row.names and not any(map(row.covers, applied))], misfits


@pytest.fixture(scope="module")
def findings():
    return run_ranks(use_everything, 1, backend=None, env={"MYEXT_REPLACE": "gloo"}, timeout=300)[0]


def test_the_table_lists_every_patch_and_has_no_idle_row(findings):
    unlisted, idle, _ = findings
    assert unlisted == set()
    assert idle == [] or not HAS_TORCHSCRIPT


def test_each_hook_takes_the_arguments_of_the_function_that_it_replaces(findings):
    assert findings[2] == []


def test_the_manual_shows_the_table():
    manual = (Path(__file__).parents[1] / "docs/compatibility.md").read_text()
    assert [row for row in TABLE if f"| {row.when} | {row.what} | {row.why} |" not in manual] == []
