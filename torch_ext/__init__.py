"""myext: a fast, checked and traceable backend for torch.distributed.

``import torch`` imports this package to register the backend, so every public name is resolved on first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The redundant aliases mark these as public.
    from torch_ext._backend.default_group import ensure_process_group as ensure_process_group
    from torch_ext._backend.flight_recorder import dump_flight_record as dump_flight_record
    from torch_ext._backend.inspection import group_info as group_info
    from torch_ext._backend.register import register as register
    from torch_ext._backend.subgroups import HierarchicalModelAverager as HierarchicalModelAverager
    from torch_ext._backend.subgroups import new_subgroups as new_subgroups
    from torch_ext._backend.survival.catch_up import catch_up as catch_up
    from torch_ext._backend.survival.shrink import shrink as shrink
    from torch_ext._costs.analyze.analyzer import analyze as analyze
    from torch_ext._costs.analyze.report import Report as Report
    from torch_ext._costs.plan.planner import plan as plan
    from torch_ext._costs.plan.result import Plan as Plan
    from torch_ext._costs.plan.timing import Hardware as Hardware
    from torch_ext._costs.pretend.collective import Collective as Collective
    from torch_ext._costs.pretend.dry_run import dry_run as dry_run
    from torch_ext._graphs.enable import enable_tracing as enable_tracing
    from torch_ext._graphs.jit.options import trace_options as trace_options

_MODULE_OF = {
    "Collective": "_costs.pretend.collective",
    "Hardware": "_costs.plan.timing",
    "HierarchicalModelAverager": "_backend.subgroups",
    "Plan": "_costs.plan.result",
    "Report": "_costs.analyze.report",
    "analyze": "_costs.analyze.analyzer",
    "catch_up": "_backend.survival.catch_up",
    "dry_run": "_costs.pretend.dry_run",
    "dump_flight_record": "_backend.flight_recorder",
    "enable_tracing": "_graphs.enable",
    "ensure_process_group": "_backend.default_group",
    "group_info": "_backend.inspection",
    "new_subgroups": "_backend.subgroups",
    "plan": "_costs.plan.planner",
    "register": "_backend.register",
    "shrink": "_backend.survival.shrink",
    "trace_options": "_graphs.jit.options",
}
__all__ = sorted(_MODULE_OF)
__version__ = "0.3.0"


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
