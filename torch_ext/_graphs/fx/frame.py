"""The recorder for one frame that dynamo reads."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import SymInt, Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import exc, variables
from torch.fx import GraphModule

from torch_ext._compat import temporary
from torch_ext._compat.dispatch import tree_map_only
from torch_ext._compat.functional import FUNCTIONAL_OPS
from torch_ext._compat.groups import open_batches
from torch_ext._graphs.fx import dynamo_api
from torch_ext._graphs.fx.functional import MARK
from torch_ext._graphs.fx.ops import OPS
from torch_ext._graphs.fx.reader import intercepting
from torch_ext._graphs.fx.recorder import Recorder
from torch_ext._graphs.fx.work import CapturedWork

_running: ContextVar["Frame | None"] = ContextVar("running", default=None)
current_recorder = _running.get


class Frame(Recorder):
    """It numbers the frame's calls. One that turns out not to fit the graph breaks it on a second reading."""

    def __init__(self, graph: Any) -> None:
        super().__init__()
        self.open_managers: list[int] = []
        self._calls = 0
        self._origins: dict[CapturedWork, int] = {}
        self._variables: dict[int, tuple[Any, Any]] = {}  # By a value's id: the value, and its variable.
        self._owners: dict[torch.UntypedStorage, Tensor] = {}  # A view to another dtype may have no base.
        self._left_to_eager: dict[int, str] = vars(graph.root_tx.speculation_log).setdefault("myext", {})
        before = set(open_batches())
        graph.add_cleanup_hook(lambda: [open_batches().pop(group) for group in set(open_batches()) - before])

    @staticmethod
    def of(tx: Any) -> "Frame":
        if not hasattr(tx.output, "myext"):
            tx.output.myext = Frame(tx.output)
        return tx.output.myext

    @staticmethod
    def finish(graph: Any) -> None:
        if frame := getattr(graph, "myext", None):
            for origin in frame.open_managers:
                frame.leave_to_eager(origin, "inside which the graph breaks")
            for work in frame.unfinished():
                frame.leave_to_eager(frame._origins[work], "that is not waited for in the same graph")
            if graph.export:
                _keep_aliases_of_data(graph)

    def begin_call(self) -> int:
        self._calls += 1
        if reason := self._left_to_eager.get(self._calls):
            dynamo_api.break_graph(reason)
        return self._calls

    def leave_to_eager(self, origin: int, which: str) -> NoReturn:
        self._left_to_eager[origin] = reason = f"myext: cannot capture a call {which}"
        dynamo_api.restart(reason)

    def run(self, tx: Any, origin: int, function: Callable[[], Any]) -> Any:
        """Runs torch.distributed's code, and records the calls that it makes."""
        known = len(self.works)
        try:
            with temporary.variable(_running, self), tx.fake_mode, enable_python_dispatcher(), intercepting():
                return function()
        except exc.TorchDynamoException:
            raise
        except Exception as error:  # Eager then raises it, if it is one there.
            dynamo_api.break_graph(f"{type(error).__name__}: {error}")
        finally:
            self._origins.update(dict.fromkeys(self.works[known:], origin))

    def stand_in(self, tx: Any, variable: Any) -> Any:
        """A value that only this variable has."""
        value = dynamo_api.example_of(variable)
        if isinstance(value, Tensor):
            with tx.fake_mode, enable_python_dispatcher():
                value = torch.empty(value.shape, dtype=value.dtype, device=value.device)
            self._owners[value.untyped_storage()] = value
        self._variables[id(value)] = value, variable
        return value

    def variable_for(self, value: Tensor | SymInt) -> Any:
        if id(value) in self._variables:
            return self._variables[id(value)][1]
        base = self._owners.get(value.untyped_storage()) if isinstance(value, Tensor) else None
        if isinstance(value, Tensor) and base is None and value.shape == (0,):
            # gather_single makes this placeholder on the ranks that receive nothing.
            empty = torch.ops.aten.empty.memory_format
            return self.variable_for(self.emit(empty, [0], dtype=value.dtype, device=value.device))
        if not isinstance(value, Tensor) or base is None:
            raise RuntimeError(
                "myext: cannot capture a PREMUL_SUM whose tensor factor was set outside the graph"
            )
        # torch.distributed views complex and 8-bit numbers as those that every backend has.
        if base.is_complex():
            return self.variable_for(self.emit(torch.ops.aten.view_as_real.default, base))
        return self.variable_for(self.emit(torch.ops.aten.view.dtype, base, value.dtype))

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        tx = dynamo_api.current_translator()
        if op is OPS.start.default and (control_flow := dynamo_api.enclosing_control_flow(tx)):
            dynamo_api.break_graph(
                f"myext: cannot capture {args[0]} inside {control_flow}, where torch allows no side effects. "
                "Only calls that have a functional form can be there"
            )
        args = tree_map_only((Tensor, SymInt), lambda value: self.variable_for(value).as_proxy(), args)
        mark = MARK if op in FUNCTIONAL_OPS else None
        return self._value_of(tx, dynamo_api.add_node(tx, op, args, kwargs, mark))

    def _value_of(self, tx: Any, result: Any) -> Any:
        if isinstance(result, variables.BaseListVariable):
            return [self._value_of(tx, item) for item in result.items]
        return result.as_python_constant() if result.is_python_constant() else self.stand_in(tx, result)


def _keep_aliases_of_data(graph: Any) -> None:
    """Export takes `x.data` for a new constant, so a call would read garbage and write to nothing."""
    parts: list[Any] = [
        part for root in graph.nn_modules.values() if isinstance(root, GraphModule) for part in root.modules()
    ]
    for part in (graph, *parts):
        for node in part.graph.nodes:
            if node.target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
                node.target = torch.ops.aten.detach.default
        if part is not graph:
            part.recompile()
