"""The opt-ins that change how collectives are traced and counted."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch_ext._compat import temporary
from torch_ext._graphs.calls.groups import ANY_RANK
from torch_ext._graphs.calls.local import COMMUNICATE
from torch_ext._graphs.jit.functions import inlining_functions


@contextmanager
def trace_options(
    *, any_rank: bool = False, inline_functions: bool = False, communicate: bool = False
) -> Iterator[None]:
    """Turns options on for the traces and counts that this thread makes inside the block.

    Args:
        any_rank: the graph is the same on every rank, so any rank may replay it. The world size and the
            groups are still checked. It applies to ``torch.export`` and ``make_fx`` too.
        inline_functions: record what each ``autograd.Function`` does in ``forward``, so that the trace can be
            saved and fvcore counts inside it. The custom backward is lost, and backpropagating raises.
        communicate: fvcore, mmengine and ``analyze`` run real collectives, so every rank must count.

    >>> import io, torch, torch.distributed as dist, torch_ext
    >>> class Sum(torch.autograd.Function):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         x = x.clone()
    ...         dist.all_reduce(x)
    ...         return x
    >>> file = io.BytesIO()
    >>> with torch_ext.dry_run(world_size=2), torch_ext.trace_options(any_rank=True, inline_functions=True):
    ...     torch.jit.save(torch.jit.trace(lambda x: Sum.apply(x), torch.zeros(1)), file)
    >>> with torch_ext.dry_run(world_size=2, rank=1):
    ...     torch.jit.load(io.BytesIO(file.getvalue()))(torch.ones(1))
    tensor([2.])
    """
    with ExitStack() as stack:
        for option, wanted in ((ANY_RANK, any_rank), (COMMUNICATE, communicate)):
            if wanted:
                stack.enter_context(temporary.variable(option, True))
        if inline_functions:
            stack.enter_context(inlining_functions())
        yield
