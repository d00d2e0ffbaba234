"""Importing this registers the kernels that record collectives in a trace."""

from torch_ext._graphs.jit import differentiable, kernels

PATCHES = kernels.COALESCING_PATCHES
_LIBRARIES = [kernels.register(), *differentiable.register()]  # A registration lasts as long as its Library.
