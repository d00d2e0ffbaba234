"""A torch whose private names have changed costs a job nothing but the capture of its collectives."""

import functools
import inspect
import pkgutil
import sys

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torch_ext
from tests.ranks import init_group, run_ranks
from tests.torchscript import needs_torchscript
from tests.tracing.jobs import Calls

from .tools import compiled

TOOLS = {
    "compile": lambda model, x: compiled(model),
    "make_fx": lambda model, x: make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "trace": lambda model, x: torch.jit.trace(model, x),
}


def owner_and_name(path):
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(owner), name


def renamed(path):
    """torch itself still finds the name, as it would find the new one."""

    def change():
        module, name = owner_and_name(path)
        value = vars(module).pop(name)

        def find(wanted):
            if wanted != name or sys._getframe(1).f_globals["__name__"].startswith("torch_ext"):
                raise AttributeError(wanted)
            return value

        module.__getattr__ = find

    return change


def with_parameters(path, example):
    """The function then shows the parameters of `example`, and takes what it took."""

    def change():
        owner, name = owner_and_name(path)
        original = getattr(owner, name)
        changed = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
        changed.__signature__ = inspect.signature(example)
        setattr(owner, name, changed)

    return change


def shared(x):
    y = x * 2
    dist.broadcast(y, 0)
    return y


def run_changed(change, body):
    def main(rank):
        # The ranks' server has imported some of these, before the change.
        for name in [name for name in sys.modules if name.startswith("torch_ext._graphs")]:
            del sys.modules[name]
        vars(torch_ext).pop("_graphs", None)
        change()
        init_group(0, 1)
        return body()

    return run_ranks(main, 1, backend=None)[0]


@pytest.mark.parametrize(
    ("change", "tool"),
    [
        (renamed("torch._library.effects.EffectType"), "export"),
        (renamed("torch._C._dynamo.eval_frame.set_code_exec_strategy"), "compile"),
        (
            with_parameters(
                "torch._dynamo.variables.builder.VariableBuilder._wrap", lambda self, tx, value: 0
            ),
            "compile",
        ),
        (
            with_parameters("torch.fx.experimental.proxy_tensor.proxy_call", lambda func, proxy_mode: 0),
            "make_fx",
        ),
        (with_parameters("torch._functorch.partitioners.fx_graph_cse", lambda settings, fx_g: 0), "export"),
        pytest.param(renamed("torch._C.ListType"), "trace", marks=needs_torchscript),
    ],
)
def test_only_capturing_a_collective_fails_and_says_why(change, tool):
    def body():
        x = torch.ones(2)
        assert shared(x).tolist() == [2, 2]
        assert TOOLS[tool](Calls(lambda x: x + 2), x)(x).tolist() == [3, 3]
        with pytest.raises(
            Exception, match=r"myext: cannot capture a collective, since torch \S+ has changed"
        ):
            TOOLS[tool](Calls(shared), x)(x)
        assert torch.compile(shared, backend="eager")(x).tolist() == [2, 2]

    run_changed(change, body)


def test_a_function_may_gain_an_argument():
    def change():
        original = FakeTensorMode._dispatch_impl
        FakeTensorMode._dispatch_impl = lambda self, func, *args, extra=None: original(self, func, *args)

    def body():
        make_fx(torch.neg)(torch.ones(2))  # Loads the adapter.
        FakeTensorMode._dispatch_impl = functools.partialmethod(FakeTensorMode._dispatch_impl, extra=1)
        return compiled(Calls(shared))(torch.ones(2)).tolist()

    assert run_changed(change, body) == [2, 2]


def test_a_job_that_captures_nothing_loads_no_adapter():
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        parts = ("torch_ext._graphs.fx", "torch_ext._graphs.jit", "torch_ext._costs")
        return [name for name in sys.modules if name.startswith(parts)]

    assert run_ranks(body, 1) == [[]]


def test_the_backend_runs_without_the_other_parts():
    def change():
        sys.modules["torch_ext._graphs"] = sys.modules["torch_ext._costs"] = None

    assert run_changed(change, lambda: shared(torch.ones(2)).tolist()) == [2, 2]
