"""Records the operators that a program calls, such as aten::linear, each with the cost of its parts.

A dispatch mode sees only the parts, such as aten::addmm, because autograd splits an operator before the mode
gets it. So each operator also gets a kernel at a dispatch key above autograd, which is where TorchScript's
tracer sat. Only a thread that is counting has that key turned on.
"""

import functools
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta
from torch.library import Library, fallthrough_kernel

from torch_ext._compat.dispatch import OpOverload, lookup_op, mode_stack
from torch_ext._compat.modes import is_capturing
from torch_ext._compat.patch import Patch
from torch_ext._costs.counter import torch_ops, values
from torch_ext._costs.counter.counter import Cost, OpCounter
from torch_ext._costs.counter.op_families import UNLISTED_NAMESPACES, may_be_heavy

CONVOLUTION = "aten::_convolution"
FUSED_ATTENTION = "aten::_native_multi_head_attention"
_PADDED_CONVOLUTION = "aten::_convolution_mode"
# The one key above autograd that is meant for a mode, and that torch itself does not use.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)  # type: ignore[arg-type]
_KEYS = torch._C.DispatchKeySet(_KEY)
# These get no kernel, so that what they call is recorded in their place, as it was by the tracer.
_SHOWN_BY_PARTS = re.compile(
    r"""aten::(
    conv(_transpose)?\dd | convolution | (lstm|gru|rnn_tanh|rnn_relu)_cell
    # Other names of an operator.
    | linalg_matmul | ger | concat(enate)? | row_stack | swap(dims|axes) | moveaxis
    | (absolute|clip|negative|subtract|multiply|(true_)?divide|(greater|less)(_equal)?|not_equal|fix)_?
    | arc(sin|cos|tan)[h2]?_? | special_(erf(c|inv)?|exp(it|2|m1)|log(it|1p|sumexp)|(log_)?softmax|round|sinc)
    # torch makes a Parameter or another subclass from their results, which Python must not have seen before.
    | detach | alias
    )""",
    re.VERBOSE,
)


@dataclass
class Operator:
    """One call of an operator, or of an autograd.Function, under the name that the tracer gave it."""

    name: str
    modules: tuple[str, ...]
    """Those that were running, outermost first."""
    parts: list["Operator"] | None = None
    """What it called, if it stands for those unless it has a handle."""
    cost: Cost | None = None
    is_incomplete: bool = False
    """Whether it ran an op that may be heavy and has no formula."""
    is_plumbing: bool = False
    """Whether it only communicates or keeps torch's books."""
    result_size: int = 0
    """The elements of the first tensor that it returned."""
    inputs: list[values.Value] = field(default_factory=list)
    outputs: list[values.Value] = field(default_factory=list)


class OperatorRecorder(OpCounter):
    """Fills `operators`, and `uncounted` with the parts that have no formula.

    Only the operators whose names are `described` get their inputs and outputs.
    """

    def __init__(self, modules: list[str], described: Collection[str]) -> None:
        super().__init__(self._add_to_operator)
        self.uncounted: Counter[str] = Counter()
        self.operators: list[Operator] = []
        self._modules, self._described = modules, {*described, FUSED_ATTENTION}
        self._open = Operator("", (), parts=self.operators)

    @contextmanager
    def recording(self) -> Iterator[None]:
        _kernels.add_missing()
        with _functions, torch._C._IncludeDispatchKeyGuard(_KEY), self:
            yield

    @property
    def is_between_operators(self) -> bool:
        return self._open.parts is not None and not is_capturing()

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], operator: str = "") -> Any:
        if self.is_between_operators and _is_shown(op):  # It has no kernel of ours.
            return self.call_operator(op, args, kwargs, lambda: self.run(op, args, kwargs))
        return super().run(op, args, kwargs, self._open.name)

    def _add_to_operator(self, op: str, cost: Cost | None) -> None:
        operator = self._open
        if cost is None:
            self.uncounted[op] += 1
            operator.is_incomplete |= may_be_heavy(op)
        else:
            before = operator.cost or Cost(0, 0)
            operator.cost = Cost(before.products + cost.products, before.per_element + cost.per_element)

    def call_operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Callable) -> Any:
        name = torch_ops.name_of(op)
        shown_as = CONVOLUTION if name == "aten::convolution" else name
        operator = Operator(shown_as, tuple(self._modules), [] if name == _PADDED_CONVOLUTION else None)
        operator.is_plumbing = name.partition("::")[0] in UNLISTED_NAMESPACES
        if shown_as in self._described and isinstance(op, OpOverload):
            operator.inputs = values.inputs_of(op, torch_ops.arguments_by_name(op, args, kwargs))
            if shown_as != name:
                operator.inputs += _cudnn_flags()
        elif shown_as in self._described:
            operator.inputs = _tensor_values(args)
        return self._call(operator, run)

    def call_function(self, function: type, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        operator = Operator(f"prim::PythonOp.{function.__name__}", tuple(self._modules), parts=[])
        operator.is_plumbing = function.__module__.startswith(("torch.distributed.", "torch_ext."))
        if operator.name in self._described:
            operator.inputs = _tensor_values([*args, *kwargs.values()])
        return self._call(operator, lambda: forward(*args, **kwargs))

    def _call(self, operator: Operator, run: Callable[[], Any]) -> Any:
        caller, self._open = self._open, operator
        assert caller.parts is not None
        caller.parts.append(operator)
        try:
            result = run()
        except BaseException:  # The program may catch it.
            if operator.cost is None and not operator.parts:
                caller.parts.pop()
            raise
        finally:
            self._open = caller
        # The tracer gave a Function one output, even if that is a tuple.
        results = result if isinstance(result, tuple) and operator.parts is None else (result,)
        sizes = (values.local_part(each).numel() for each in results if isinstance(each, Tensor))
        operator.result_size = next(sizes, 0)
        if operator.name in self._described:
            operator.outputs = values.outputs_of(operator.name, operator.inputs, results)
        return result


@functools.cache
def _is_shown(op: Any) -> bool:
    """The tracer left out torch's questions about a tensor, such as `item`."""
    return (
        not isinstance(op, OpOverload) or op.namespace not in ("aten", "prim") or _makes_tensors(op._schema)
    )


def _makes_tensors(schema: torch.FunctionSchema) -> bool:
    return schema.is_mutable or any("Tensor" in str(each.type) for each in schema.returns)


def _tensor_values(args: Sequence[Any]) -> list[values.Value]:
    return [values.value_of(str(place), arg) for place, arg in enumerate(args) if isinstance(arg, Tensor)]


def _cudnn_flags() -> list[values.Value]:
    """What aten::_convolution takes beyond the arguments of aten::convolution."""
    cudnn = torch.backends.cudnn
    flags = {
        "benchmark": cudnn.benchmark,
        "deterministic": cudnn.deterministic,
        "cudnn_enabled": cudnn.enabled,
    }
    return [values.value_of(name, flag) for name, flag in (flags | {"allow_tf32": True}).items()]


def _waiting_recorder() -> OperatorRecorder | None:
    # On the stack of modes, which autograd's threads inherit, and which lacks it while torch compiles.
    recorder = next((mode for mode in reversed(mode_stack()) if isinstance(mode, OperatorRecorder)), None)
    return recorder if recorder is not None and recorder.is_between_operators else None


def _kernel(full_name: str, /, *args: Any, **kwargs: Any) -> Any:
    op = lookup_op(full_name)
    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        recorder = _waiting_recorder()
        if recorder is None or _is_identity_of_function(op):
            return op(*args, **kwargs)
        return recorder.call_operator(op, args, kwargs, lambda: op(*args, **kwargs))


def _is_identity_of_function(op: OpOverload) -> bool:
    """Autograd makes a view of an input that a Function returns."""
    return op is torch.ops.aten.view_as.default and not torch._C._is_fwd_grad_enabled()


class _Kernels:
    """One for each op, since torch cannot call a fallback in Python while a mode is on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._libraries: dict[str, Library] = {}
        self._seen: set[str] = set()

    def add_missing(self) -> None:
        with self._lock:
            if not self._libraries:
                self._library("_").fallback(fallthrough_kernel, _KEY_NAME)
                # Higher-order ops, such as flex attention, dispatch in Python and know no fallback.
                torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
                for op in torch._ops._higher_order_ops.values():
                    op.fallthrough(_KEY)
            for full_name in set(torch._C._dispatch_get_all_op_names()) - self._seen:
                self._seen.add(full_name)
                self._add(full_name)

    def _add(self, full_name: str) -> None:
        qualified, _, overload = full_name.partition(".")
        namespace = qualified.partition("::")[0]
        if namespace in UNLISTED_NAMESPACES or _SHOWN_BY_PARTS.fullmatch(qualified):
            return
        try:
            schema = torch._C._dispatch_find_schema_or_throw(qualified, overload).schema()
        except RuntimeError:  # It has kernels, but is not defined yet.
            return
        if _makes_tensors(schema):
            self._library(namespace).impl(full_name, functools.partial(_kernel, full_name), _KEY_NAME)

    def _library(self, namespace: str) -> Library:
        if namespace not in self._libraries:
            self._libraries[namespace] = Library(namespace, "IMPL")
        return self._libraries[namespace]


def _attribute_of_function(function: type, name: str) -> Any:
    value = type.__getattribute__(function, name)
    if name != "forward" or (recorder := _waiting_recorder()) is None:
        return value
    return functools.wraps(value)(functools.partial(recorder.call_function, function, value))


_kernels = _Kernels()
# `apply` looks `forward` up at each call. A patch of `apply` would miss `gather = Gather.apply`.
_functions = Patch(FunctionMeta, "__getattribute__", _attribute_of_function)
