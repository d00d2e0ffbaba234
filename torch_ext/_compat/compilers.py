"""The modules of torch's compilers, and what an op must tell them. This one imports none of them."""

import sys
from typing import Any

import torch
from torch._library.effects import EffectType
from torch.fx import Node
from torch.library import Library

from torch_ext._compat.wrapping import wrap

PROXY_TENSOR = "torch.fx.experimental.proxy_tensor"
EXPORT = "torch.export._trace"
DYNAMO = "torch._dynamo"
PARTITIONER = "torch._functorch.partitioners"
AOT_WRAPPERS = "torch._functorch._aot_autograd.runtime_wrappers"
INDUCTOR = "torch._inductor.compile_fx"


def keep_in_order(library: Library, name: str) -> None:
    """Such ops are never dropped, merged or repeated, and keep their order among themselves."""
    Library._register_effectful_op(library, name, EffectType.ORDERED)


def ordered_op_in(node: Node) -> Any:
    """The op, if `node` calls one of those in a functional graph. Its arguments follow a token and the op."""
    return node.args[1] if node.target is torch.ops.higher_order.with_effects else None


def hide_tokens_from_ddp() -> None:
    """DDP's optimiser runs each part of a split graph once on fakes, and then gets the tokens as outputs."""

    def post_compile(original: Any, wrapper: Any, *args: Any, runtime_metadata: Any) -> Any:
        tokens = wrapper.out_metas[: len(runtime_metadata.tokens)]
        if tokens and all(getattr(token, "shape", None) == (0,) for token in tokens):
            wrapper.out_metas = wrapper.out_metas[len(tokens) :]
            wrapper.fwd_output_strides = wrapper.fwd_output_strides[len(tokens) :]
        return original(wrapper, *args, runtime_metadata=runtime_metadata)

    wrap(sys.modules[AOT_WRAPPERS].FakifiedOutWrapper, "post_compile", post_compile)


def is_inside_compile() -> bool:
    """Whether a trace is a stage of torch.compile, whose graphs never leave this job."""
    return torch._guards.TracingContext.try_get() is not None and not torch.compiler.is_exporting()
