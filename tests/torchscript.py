"""torch 2.16 has no torch.jit.trace, script or load. Without `script`, fvcore does not import."""

import pytest
import torch

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
