"""Lets torch.jit.trace, and the FLOP counters built on it, see collectives. The manual is docs/tracing.md."""

from .enable import enable_tracing
from .options import trace_options

__all__ = ["enable_tracing", "trace_options"]
