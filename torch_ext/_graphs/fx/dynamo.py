"""Captures under dynamo, which is the first stage of torch.compile and of strict torch.export.

Dynamo cannot read torch.distributed's functions, so they run while it compiles, on stand-ins for the tensors.
What they return, such as a work, exists only then.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._dynamo import variables
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.builder import VariableBuilder

from torch_ext._compat.groups import open_batches
from torch_ext._graphs.adapters import hook
from torch_ext._graphs.calls.callers import TENSOR_FORM_OF, why_objects_are_refused
from torch_ext._graphs.calls.forms import COLLECTIVE_FUNCTIONS, COLLECTIVE_NAME
from torch_ext._graphs.calls.work import finished_work
from torch_ext._graphs.fx import dynamo_api, reader
from torch_ext._graphs.fx.frame import Frame, current_recorder
from torch_ext._graphs.fx.work import CapturedFuture, CapturedWork, UnknownRank

_P2P_FIELDS = ("op", "tensor", "peer", "group", "tag")
_GUARDED_BY_IDENTITY = (dist.ProcessGroup, dist.ReduceOp, dist.ReduceOp.RedOpType, timedelta)
_coalescing_manager = dist.distributed_c10d._coalescing_manager
_HELPERS = (
    dist.batch_isend_irecv,
    dist.P2POp,
    dist.ReduceOp,
    _coalescing_manager,
    dist._make_nccl_premul_sum,
)
_OBJECT_COLLECTIVES = [getattr(dist, name) for name in TENSOR_FORM_OF]
_FUNCTIONS = {id(function) for function in (*COLLECTIVE_FUNCTIONS, *_OBJECT_COLLECTIVES, *_HELPERS)}


@functools.cache
def _capturing(kind: Any, function: Any) -> type:
    """A subclass of dynamo's own variable for `function`, which differs only in how it is called."""

    class Capturing(kind):
        def call_function(self, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            if function in _OBJECT_COLLECTIVES:
                dynamo_api.break_graph(why_objects_are_refused(function.__name__))
            objects = [dynamo_api.object_of(argument.realize()) for argument in (*args, *kwargs.values())]
            if reader.has_own_methods(objects):
                return super().call_function(tx, args, kwargs)
            return _begin_call(tx, function, args, kwargs)

    Capturing.captured = staticmethod(function)
    return Capturing


def _adopted(variable: Any, function: Any) -> Any:
    variable.__class__ = _capturing(variable.__class__, function)
    return variable


class _Object(variables.VariableTracker):
    """What a function has returned. `origin` numbers that call, which eager must make if this cannot do."""

    _nonvar_fields = {"value", *variables.VariableTracker._nonvar_fields}  # noqa: RUF012

    def __init__(self, value: Any, origin: int, **options: Any) -> None:
        super().__init__(**options)
        self.value, self.origin = value, origin

    def python_type(self) -> type:
        return type(self.value)

    def var_getattr(self, tx: Any, name: str) -> Any:
        if inspect.ismethod(attribute := getattr(self.value, name, None)):
            return variables.LambdaVariable(
                lambda *args, **kwargs: self.call_method(tx, name, [*args], kwargs)
            )
        return _variable_for(tx, attribute, self.origin)

    tp_getattro_impl = var_getattr

    def call_method(self, tx: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(self.value, CapturedFuture) and name in ("then", "add_done_callback"):
            self.call_method(tx, "wait", [], {})
            [callback] = *args, *kwargs.values()
            result = callback.call_function(tx, [self], {})
            return _Object(CapturedFuture(lambda: result), self.origin)
        if not hasattr(self.value, name):
            return super().call_method(tx, name, args, kwargs)
        return _call(tx, getattr(self.value, name), args, kwargs, self.origin)

    def reconstruct(self, codegen: Any) -> None:
        frame = Frame.of(codegen.tx)
        if not isinstance(self.value, CapturedWork) or self.value.is_pending:
            frame.leave_to_eager(self.origin, "whose result outlives the compiled graph")
        codegen.add_push_null(
            lambda: codegen.load_import_from(finished_work.__module__, finished_work.__name__)
        )
        codegen(_variable_for(codegen.tx, self.value.outputs, self.origin))
        codegen.call_function(1, False)


class _Source(_Object):
    """The rank that a recv from any source returns, which only eager can tell."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        frame = Frame.of(dynamo_api.current_translator())
        frame.leave_to_eager(self.origin, "of recv from any source, whose returned rank is used")

    as_proxy = as_python_constant = call_method = reconstruct = _refuse


class _Manager(variables.ContextWrappingVariable):
    """A `_coalescing_manager`, which is entered and left while compiling."""

    def __init__(self, manager: Any, origin: int) -> None:
        super().__init__(target_values=None)
        self.manager, self.origin = manager, origin

    def enter(self, tx: Any) -> Any:
        Frame.of(tx).open_managers.append(self.origin)
        return _call(tx, self.manager.__enter__, [], {}, self.origin)

    def exit(self, tx: Any, *exception: Any) -> Any:
        _call(tx, lambda: self.manager.__exit__(None, None, None), [], {}, self.origin)
        Frame.of(tx).open_managers.remove(self.origin)
        return variables.ConstantVariable.create(None)

    def reconstruct(self, codegen: Any) -> None:
        Frame.of(codegen.tx).leave_to_eager(self.origin, "inside which the graph breaks")

    reconstruct_type = reconstruct


def _begin_call(tx: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    frame = Frame.of(tx)
    origin = frame.begin_call()
    if open_batches() and not frame.open_managers:
        dynamo_api.break_graph(
            "myext: cannot capture a call inside a _coalescing_manager that eager has entered"
        )
    dynamo_api.guard_default_group(tx)
    return _call(tx, function, args, kwargs, origin)


def _call(tx: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any], origin: int) -> Any:
    values = [_value_of(tx, argument) for argument in args]
    named = {name: _value_of(tx, argument) for name, argument in kwargs.items()}
    result = Frame.of(tx).run(tx, origin, lambda: function(*values, **named))
    return _Manager(result, origin) if function is _coalescing_manager else _variable_for(tx, result, origin)


def _value_of(tx: Any, variable: Any, *, in_list: bool = False) -> Any:
    variable = variable.realize()
    if isinstance(variable, _Object):
        return variable.value
    if function := getattr(type(variable), "captured", None):
        return function
    if isinstance(variable, variables.TensorVariable):
        return Frame.of(tx).stand_in(tx, variable)
    if isinstance(variable, variables.SymNodeVariable):
        # Only split sizes may stay symbolic, and they come in lists.
        return Frame.of(tx).stand_in(tx, variable) if in_list else variable.evaluate_expr(tx.output)
    if isinstance(variable, variables.BaseListVariable):
        items = [_value_of(tx, item, in_list=True) for item in variable.items]
        return items if isinstance(variable, variables.ListVariable) else tuple(items)
    value = dynamo_api.object_of(variable)
    if isinstance(value, dist.P2POp):
        return dist.P2POp(
            *(_value_of(tx, dynamo_api.attribute_of(tx, variable, name)) for name in _P2P_FIELDS)
        )
    if isinstance(value, _GUARDED_BY_IDENTITY):
        if variable.source:
            dynamo_api.guard_identity(variable.source)
        return value
    if not variable.is_python_constant():
        dynamo_api.break_graph(f"myext: cannot capture a collective with the argument {variable}")
    return variable.as_python_constant()


def _variable_for(tx: Any, value: Any, origin: int) -> Any:
    if isinstance(value, variables.VariableTracker):
        return value
    if isinstance(value, torch.Tensor):
        return Frame.of(tx).variable_for(value)
    if isinstance(value, list):
        items = [_variable_for(tx, item, origin) for item in value]
        return variables.ListVariable(items, mutation_type=variables.base.ValueMutationNew())
    if variables.ConstantVariable.is_literal(value):
        return variables.ConstantVariable.create(value)
    if isinstance(value, UnknownRank):
        return _Source(value, origin)
    if id(value) in _FUNCTIONS:
        return _adopted(variables.UserFunctionVariable(value), value)
    return _Object(value, origin)


def _build(build: Callable[..., Any], self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    variable = build(self, value, *args, **kwargs)
    is_ours = id(value) in _FUNCTIONS and not dynamo_api.takes_groups_as_inputs()
    return _adopted(variable, value) if is_ours else variable


def _group_attribute(
    look_up: Callable[..., Any], self: Any, tx: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    is_method = COLLECTIVE_NAME.fullmatch(name) and type(dynamo_api.object_of(self)) is dist.ProcessGroup
    if not is_method or dynamo_api.takes_groups_as_inputs():
        return look_up(self, tx, name, *args, **kwargs)

    def method(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        return getattr(group, name)(*args, **kwargs)

    return variables.LambdaVariable(lambda *args, **kwargs: _begin_call(tx, method, [self, *args], kwargs))


def _end_graph(end: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    Frame.finish(self)
    return end(self, *args, **kwargs)


PATCHES = (
    hook(VariableBuilder, "_wrap", _build),
    hook(dynamo_api.GROUP_VARIABLE, dynamo_api.GETATTR, _group_attribute),
    hook(OutputGraph, "compile_subgraph", _end_graph),  # At a return or a graph break.
)
for _function in (*COLLECTIVE_FUNCTIONS, *_OBJECT_COLLECTIVES, dist.batch_isend_irecv):
    dynamo_api.never_compile(_function)
reader.recorder_finders.insert(0, current_recorder)
