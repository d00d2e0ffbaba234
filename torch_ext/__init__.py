"""myext: a fast, checked and traceable backend for torch.distributed.

``import torch`` imports this package to register the backend, so every public name is resolved on first use.
"""

import importlib

_MODULE_OF = {
    "Collective": "analysis",
    "Report": "analysis",
    "analyze": "analysis",
    "dry_run": "analysis",
    "enable_tracing": "tracing",
    "ensure_process_group": "default_group",
    "group_info": "inspection",
    "trace_options": "tracing",
}
__all__ = sorted(_MODULE_OF)
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
