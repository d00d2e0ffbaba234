"""myext: a fast, checked and traceable backend for torch.distributed.

``import torch`` imports this package to register the backend, so every public name is resolved on first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The redundant aliases mark these as public.
    from torch_ext._register import register as register
    from torch_ext._survival import shrink as shrink
    from torch_ext.analysis import Collective as Collective
    from torch_ext.analysis import Report as Report
    from torch_ext.analysis import analyze as analyze
    from torch_ext.analysis import dry_run as dry_run
    from torch_ext.default_group import ensure_process_group as ensure_process_group
    from torch_ext.flight_recorder import dump_flight_record as dump_flight_record
    from torch_ext.inspection import group_info as group_info
    from torch_ext.planning import Hardware as Hardware
    from torch_ext.planning import Plan as Plan
    from torch_ext.planning import plan as plan
    from torch_ext.subgroups import HierarchicalModelAverager as HierarchicalModelAverager
    from torch_ext.subgroups import new_subgroups as new_subgroups
    from torch_ext.tracing import enable_tracing as enable_tracing
    from torch_ext.tracing import trace_options as trace_options

_MODULE_OF = {
    "Collective": "analysis",
    "Hardware": "planning",
    "HierarchicalModelAverager": "subgroups",
    "Plan": "planning",
    "Report": "analysis",
    "analyze": "analysis",
    "dry_run": "analysis",
    "dump_flight_record": "flight_recorder",
    "enable_tracing": "tracing",
    "ensure_process_group": "default_group",
    "group_info": "inspection",
    "new_subgroups": "subgroups",
    "plan": "planning",
    "register": "_register",
    "shrink": "_survival",
    "trace_options": "tracing",
}
__all__ = sorted(_MODULE_OF)
__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
