"""Puts every collective into the graphs of torch.compile, torch.export and make_fx.

`reader` turns a call of a group's method into a `Call`, and `recorder` turns that into the ops of `ops` or
torch's functional collectives. `proxy` drives them for the tools that run the user's Python, and `dynamo` for
the one that reads it.
"""

import importlib
import logging

from torch.library import Library

from torch_ext._compat import compilers
from torch_ext._graphs.fx import ops
from torch_ext._graphs.fx.imports import when_imported


def enable(dry_run_mode: type) -> Library:
    """Each tool is adapted once the program imports it, so that one that never compiles pays nothing."""

    def adapt(tool: str, adapter: str, *arguments: object) -> None:
        def install() -> None:
            try:
                importlib.import_module(f"{__name__}.{adapter}").install(*arguments)
            except (ImportError, AttributeError):  # On a newer torch, what works without us must still work.
                message = "myext: cannot adapt %s of this torch, so only its own collectives are captured"
                logging.getLogger("torch_ext").warning(message, tool, exc_info=True)

        when_imported(tool, install)

    library = ops.define()
    adapt(compilers.PROXY_TENSOR, "proxy", dry_run_mode)
    adapt(compilers.EXPORT, "export", dry_run_mode)
    adapt(compilers.DYNAMO, "dynamo")
    adapt(compilers.PARTITIONER, "partitioner")
    adapt(compilers.INDUCTOR, "inductor")
    when_imported(compilers.AOT_WRAPPERS, compilers.hide_tokens_from_ddp)
    return library
