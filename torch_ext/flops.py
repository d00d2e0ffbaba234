"""fvcore's interface for counting, with exact counts, on any torch and on one rank of a live job.

Import from here in place of ``fvcore.nn``. The manual is docs/counting.md.
"""

from torch_ext._costs.analyze.statistics import Handle, parameter_count
from torch_ext._costs.counter.values import get_shape
from torch_ext._costs.flops.analysis import (
    ActivationCountAnalysis,
    FlopCountAnalysis,
    activation_count,
    flop_count,
)
from torch_ext._costs.flops.printing import flop_count_str, flop_count_table, parameter_count_table

__all__ = [
    "ActivationCountAnalysis",
    "FlopCountAnalysis",
    "Handle",
    "activation_count",
    "flop_count",
    "flop_count_str",
    "flop_count_table",
    "get_shape",
    "parameter_count",
    "parameter_count_table",
]
