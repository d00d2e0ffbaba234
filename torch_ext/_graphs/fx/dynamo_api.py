"""The inside of dynamo, which reads a program's bytecode and holds a variable in place of each value."""

from typing import Any, NoReturn

import torch.distributed as dist
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo import exc, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables import distributed, script_object
from torch._dynamo.variables.builder import wrap_fx_proxy

current_translator = InstructionTranslator.current_tx

_CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan", "associative_scan")
# Renamed in torch 2.14.
GETATTR = "tp_getattro_impl" if hasattr(variables.VariableTracker, "tp_getattro_impl") else "var_getattr"
GROUP_VARIABLE = (
    getattr(distributed, "ProcessGroupVariable", None)  # Up to torch 2.11.
    or getattr(script_object, "TorchScriptObjectVariable", None)  # Up to 2.13.
    or getattr(script_object, "CustomClassObjectVariable", None)
)


def attribute_of(translator: Any, variable: Any, name: str) -> Any:
    return getattr(variable, GETATTR)(translator, name)


def break_graph(reason: str) -> NoReturn:
    """Leaves the current call to eager. With fullgraph=True, this is the error."""
    exc.unimplemented(gb_type="Collective that cannot be captured", context="", explanation=reason, hints=[])


def never_compile(function: Any) -> None:
    """When eager calls `function`, dynamo leaves it and all that it calls alone. It may still be inlined."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def restart(reason: str) -> NoReturn:
    """Reads the frame again from its start. Only the speculation log is kept."""
    raise exc.RestartAnalysis(restart_reason=reason)


def guard_identity(source: Any) -> None:
    install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def guard_default_group(translator: Any) -> None:
    guard_identity(AttrSource(AttrSource(translator.import_source("torch.distributed"), "group"), "WORLD"))


def add_node(translator: Any, op: Any, args: Any, kwargs: Any, mark: str | None) -> Any:
    """Returns the variable for the result. The arguments hold proxies, and later stages see `mark`."""
    proxy = translator.output.create_proxy("call_function", op, args, kwargs)
    if mark:
        proxy.node.meta["custom"] = {**proxy.node.meta.get("custom", {}), mark: True}
    return wrap_fx_proxy(translator, proxy)


def enclosing_control_flow(translator: Any) -> str | None:
    """The name of the op, such as "cond", whose branch or body is being read."""
    tracer = translator.output.current_tracer
    while tracer is not None:
        if (name := getattr(tracer.source_target, "__name__", None)) in _CONTROL_FLOW:
            return name
        tracer = tracer.parent
    return None


def example_of(variable: Any) -> Any:
    """The fake tensor or the symbol behind a variable."""
    return variable.as_proxy().node.meta["example_value"]


def object_of(variable: Any) -> Any:
    """The real object behind a variable, if it has one."""
    value = vars(variable).get("value")
    return getattr(value, "real_obj", value)


def takes_groups_as_inputs() -> bool:
    """In this mode one graph serves all ranks."""
    return getattr(getattr(dist, "config", None), "compile_on_one_rank", False)
