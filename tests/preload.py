"""What the server that forks the ranks loads first, so that no rank has to. It runs none of it."""

import contextlib
import gc
import importlib
import inspect

gc.disable()
for name in (
    "expecttest",
    "hypothesis",
    "torch._dynamo",
    "torch._functorch.aot_autograd",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "torch.export._trace",
    "torch.nn.attention.flex_attention",
    "torch_ext._backend.creator",
    "torch_ext._graphs.enable",
    "tests.jobs",
    "tests.faults.jobs",
):
    importlib.import_module(name)

importlib.import_module("torch_ext._backend.build.loader").load()
with contextlib.suppress(OSError):  # As it loads, UCX may spin for 0.2 s to measure the clock.
    importlib.import_module("torch_ext._backend.network.ucx").find_library()

# A miss maps all files to their modules, as each rank would otherwise do to register our ops.
inspect.getmodule(compile("", "<nowhere>", "exec"))
gc.freeze()  # A rank's collector would otherwise walk all of that, and copy each page that it touches.
gc.enable()
