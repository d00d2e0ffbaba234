"""Compiled functions and higher-order ops, inside a dry run and after it."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.nn.attention.flex_attention import flex_attention

import torch_ext
from tests.torchscript import needs_torchscript

from .cases import reduced
from .jobs import Calls, sample

pytestmark = pytest.mark.filterwarnings("ignore", "error:myext")


def compiled_function(**options):
    """The function, and a list that grows whenever its compiled form runs."""
    torch.compiler.reset()
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(None) or graph(*args)

    return torch.compile(lambda x: x @ x.T, backend=backend, **options), runs


@pytest.mark.parametrize("runs_before", [0, 1])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_is_eager_only_inside(fullgraph, runs_before):
    (function, runs), x = compiled_function(fullgraph=fullgraph), sample(0, 0)
    for _ in range(runs_before):
        function(x)
    with torch_ext.dry_run():
        function(x)
    assert torch_ext.analyze(Calls(function), x).flops == 6 * 4 * 6
    assert len(runs) == runs_before
    function(x)
    assert len(runs) == runs_before + 1


def test_other_threads_go_on_running_compiled_code():
    (function, runs), x = compiled_function(), sample(0, 0)
    has_entered, may_leave = threading.Event(), threading.Event()

    def dry_run_that_ends_first():
        with torch_ext.dry_run():
            has_entered.set()
            assert may_leave.wait(60)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(dry_run_that_ends_first)
        assert has_entered.wait(60)
        function(x)
        with torch_ext.dry_run():
            may_leave.set()
            other.result()
    function(x)
    assert len(runs) == 2


SCRIPTED = [pytest.param(kind, marks=needs_torchscript) for kind in ("script", "trace", "freeze")]


def compiled(kind, layer, x):
    if kind == "in_place":
        layer.compile(backend="aot_eager")
        return layer
    return {
        "compile": lambda: torch.compile(layer, backend="aot_eager", fullgraph=True),
        "export": lambda: torch.export.export(layer, (x,)).module(),
        "script": lambda: torch.jit.script(layer),
        "trace": lambda: torch.jit.trace(layer, x),
        "freeze": lambda: torch.jit.freeze(torch.jit.script(layer.eval())),
    }[kind]()


@pytest.mark.parametrize("kind", ["compile", "in_place", "export", *SCRIPTED])
def test_compiled_submodules_count_and_are_left_as_they_were(kind):
    x = torch.randn(5, 4)
    model = nn.Sequential(
        compiled(kind, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), x), nn.Linear(4, 2)
    )
    norm = 0 if kind == "freeze" else 5 * 20  # Freezing folds it into the weights.
    for _ in range(2):  # Before it has been compiled, and after.
        before = copy.deepcopy(model.state_dict())
        report = torch_ext.analyze(model, x)
        assert (report.flops_by_module["0"], report.flops) == (80 + norm, 120 + norm)
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
        model(x)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.cheap, self.dear = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.dear(x), lambda x: self.cheap(x), (x,))


@pytest.mark.parametrize(("sign", "branch", "flops"), [(1, "dear", 384), (-1, "cheap", 96)])
def test_cond_counts_the_branch_that_runs(sign, branch, flops):
    report = torch_ext.analyze(Branches(), sign * torch.ones(6, 4))
    assert report.flops == report.flops_by_module[branch] == flops


def test_cond_keeps_its_gradients_and_logs_its_collectives():
    model, x = Branches(), torch.ones(6, 4)
    expected = torch.autograd.grad(model.dear(x).sum(), model.dear[0].weight)
    with torch_ext.dry_run(world_size=3) as log:
        torch.testing.assert_close(torch.autograd.grad(model(x).sum(), model.dear[0].weight), expected)
        assert torch.cond(x.sum() > 0, lambda xs: reduced(xs[0]), lambda xs: -xs[0], ([x],)).sum() == 72
    assert [call.kind for call in log] == ["all_reduce"]


@pytest.mark.parametrize("strict", [False, True])
def test_export_inside_a_dry_run_keeps_both_branches(strict):
    with torch_ext.dry_run():
        program = torch.export.export(Branches(), (torch.ones(6, 4),), strict=strict).module()
    assert [torch_ext.analyze(program, sign * torch.ones(6, 4)).flops for sign in (1, -1)] == [384, 96]


def loop(x):
    return torch.while_loop(
        lambda i, x: i < 6, lambda i, x: (i + 1, x @ x.new_ones(4, 4)), (x.new_zeros(()), x[0])
    )


@pytest.mark.parametrize(
    "function",
    [
        loop,
        lambda x: map_rows(lambda row: row @ torch.ones(4, 4), x),
        pytest.param(
            lambda x: scan(lambda state, row: (state @ torch.ones(4, 4), row + state), x[0], x),
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="torch runs one step more"),
        ),
    ],
)
def test_loops_count_every_turn(function):
    assert torch_ext.analyze(Calls(function), sample(0, 0)).flops == 6 * 4 * 4


@pytest.mark.parametrize("name", ["cond", "while_loop"])
def test_a_condition_without_a_value_is_refused(name):
    with torch.device("meta"), pytest.raises(RuntimeError, match=f"this {name} runs depends on the value"):
        torch_ext.analyze(Branches() if name == "cond" else Calls(loop), torch.ones(6, 4))


def test_what_a_score_mod_captures_gets_its_gradient():
    x, bias = sample(0, 0, (1, 2, 5, 8)), sample(0, 1, (5, 5)).requires_grad_()
    expected = torch.autograd.grad(
        nn.functional.scaled_dot_product_attention(x, x, x, bias).square().sum(), bias
    )
    with torch_ext.dry_run():
        y = flex_attention(x, x, x, lambda score, b, h, query, key: score + bias[query, key])
        torch.testing.assert_close(torch.autograd.grad(y.square().sum(), bias), expected)
