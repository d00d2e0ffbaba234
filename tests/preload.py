"""What the server that forks the ranks imports first, so that no rank has to. It runs none of it."""

import gc
import importlib
import inspect

for name in (
    "expecttest",
    "hypothesis",
    "torch._dynamo",
    "torch._functorch.aot_autograd",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.export._trace",
    "torch.nn.attention.flex_attention",
    "torch_ext._backend.creator",
    "tests.jobs",
    "tests.faults.jobs",
):
    importlib.import_module(name)

inspect.getmodule(inspect.currentframe())  # Or each rank maps files to modules, to register our ops.
gc.freeze()  # A rank's collector would otherwise walk all of that, and copy each page that it touches.
