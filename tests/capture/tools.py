"""The ways to capture a model, and helpers shared by the capture tests."""

import io
import warnings

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torch_ext
from tests.ranks import run_ranks


def run_job(body, world_size=2, backend="myext"):
    def main(rank):
        warnings.filterwarnings("ignore", message=".*deprecated")
        torch_ext.enable_tracing()
        return body(rank)

    # One rank may compile for much longer than another.
    return run_ranks(main, world_size, backend=backend, group_timeout=300, timeout=500)


def saved(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def loaded(data):
    return torch.export.load(io.BytesIO(data)).module()


def decomposed_and_reloaded(program):
    if torch.__version__ < "2.12":  # It cannot save a decomposed call whose result goes unused.
        return torch.export.load(io.BytesIO(saved(program))).run_decompositions().module()
    return loaded(saved(program.run_decompositions()))


def compiled(model, backend="aot_eager", **options):
    return torch.compile(model, fullgraph=True, backend=backend, **options)


# Each takes a module and an example input.
TOOLS = {
    "aot_eager": lambda model, x: compiled(model),
    "inductor": lambda model, x: compiled(model, "inductor"),
    "export": lambda model, x: decomposed_and_reloaded(torch.export.export(model, (x,))),
    "strict_export": lambda model, x: loaded(saved(torch.export.export(model, (x,), strict=True))),
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx_fake": lambda model, x: make_fx(model, tracing_mode="fake")(x),
}


def calls_made():
    return sum(total.calls for total in torch_ext.group_info().totals.values())


def ops_in(module):
    """The names of the ops that a graph calls, in order."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    return [str(node.args[1] if str(node.target) == "with_effects" else node.target) for node in calls]
