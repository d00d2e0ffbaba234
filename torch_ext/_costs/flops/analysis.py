"""fvcore's classes and functions for counting."""

import copy
import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils.rnn import PackedSequence

from torch_ext._costs.analyze import statistics
from torch_ext._costs.analyze.forward import require_module, run_forward
from torch_ext._costs.analyze.statistics import Handle, Measure, Statistics

logger = logging.getLogger("torch_ext.flops")

_Self = TypeVar("_Self", bound="Analysis")
_RUNS_NO_OP = (nn.Module.forward, nn.Identity.forward)


class Analysis:
    """Counts one forward pass, when a result is first asked for, and again after a setting has changed it.

    The private attributes have fvcore's names, because its own functions and subclasses read them.
    """

    _measure: Measure

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        require_module(model, type(self).__name__)
        self._model, self._inputs = model, inputs
        self._op_handles: dict[str, Handle | None] = {}
        self._has_default_handles = True
        self._ancestor_mode = "owner"
        self._warn_trace = "no_tracer_warning"
        self._enable_warn_unsupported_ops = True
        self._enable_warn_uncalled_mods = True
        self._stats: Statistics | None = None

    def total(self, module_name: str = "") -> int:
        """The count of a module with its submodules. The model is ""."""
        return sum(self.by_operator(module_name).values())

    def by_operator(self, module_name: str = "") -> Counter[str]:
        """The count of a module, by operator."""
        return self._analyze().counts[self.canonical_module_name(module_name)]

    def by_module(self) -> Counter[str]:
        """The count of every module."""
        return Counter(self._analyze().totals())

    def by_module_and_operator(self) -> dict[str, Counter[str]]:
        """The count of every module, by operator."""
        return self._analyze().counts

    def unsupported_ops(self, module_name: str = "") -> Counter[str]:
        """How often a module called each operator that is neither counted nor ignored."""
        return self._analyze().unsupported[self.canonical_module_name(module_name)]

    def uncalled_modules(self) -> set[str]:
        """The modules to which no operator belongs. Calling a module's `forward` does not call the module."""
        return self._analyze().uncalled

    def canonical_module_name(self, name: str) -> str:
        """The first name of a module that may have several. The results use that one."""
        if not isinstance(name, str):
            raise TypeError(f"myext: a module's name must be a str, but is a {type(name).__name__}")
        if self._stats is not None and name in self._stats.counts:
            return name
        wanted: Any = self._model
        for part in name.split(".") if name else ():
            wanted = wanted._modules.get(part) if wanted is not None else None
        for first_name, module in self._model.named_modules():
            if module is wanted or first_name == name:
                return first_name
        raise KeyError(f"myext: the model has no module named {name!r}")

    def set_op_handle(self: _Self, *args: Any, **kwargs: Handle | None) -> _Self:
        """Takes names of operators with their handles, in turn or as keywords. None ignores an operator.

        A handle gets the lists of an operator's inputs and outputs, and returns a number or a Counter.
        """
        if len(args) % 2:
            raise TypeError("myext: set_op_handle takes pairs of an operator's name and its handle")
        handles = kwargs | dict(zip(args[::2], args[1::2], strict=True))
        for name, handle in handles.items():
            if not isinstance(name, str) or not (handle is None or callable(handle)):
                raise TypeError(
                    f"myext: set_op_handle takes a name and a function or None, not {name!r} and {handle!r}"
                )
        self._op_handles |= handles
        self._stats = None
        return self

    def clear_op_handles(self: _Self) -> _Self:
        """Removes all handles, the built-in ones too."""
        self._op_handles, self._has_default_handles, self._stats = {}, False, None
        return self

    def ancestor_mode(self: _Self, mode: str) -> _Self:
        """An operator belongs to a module and to either its "owner"s, the default, or its "caller"s."""
        if _chosen("ancestor_mode", mode, ("owner", "caller")) != self._ancestor_mode:
            self._ancestor_mode, self._stats = mode, None
        return self

    def tracer_warnings(self: _Self, mode: str) -> _Self:
        """ "none" hides the model's warnings. Nothing is traced, so "all" equals "no_tracer_warning"."""
        self._warn_trace = _chosen("tracer_warnings", mode, ("all", "no_tracer_warning", "none"))
        return self

    def unsupported_ops_warnings(self: _Self, enabled: bool) -> _Self:
        """Whether to log the `unsupported_ops`."""
        self._enable_warn_unsupported_ops = enabled
        return self

    def uncalled_modules_warnings(self: _Self, enabled: bool) -> _Self:
        """Whether to log the `uncalled_modules`."""
        self._enable_warn_uncalled_mods = enabled
        return self

    def copy(self: _Self, new_model: nn.Module | None = None, new_inputs: Any = None) -> _Self:
        """A new analysis with the same handles and settings, of the same or another model and inputs."""
        twin = copy.copy(self)
        twin._op_handles, twin._stats = dict(self._op_handles), None
        if new_model is not None:
            require_module(new_model, type(self).__name__)
            twin._model = new_model
        if new_inputs is not None:
            twin._inputs = new_inputs
        return twin

    def _analyze(self) -> Statistics:
        if self._stats is None:
            are_several = isinstance(self._inputs, tuple) and not isinstance(self._inputs, PackedSequence)
            with warnings.catch_warnings():
                if self._warn_trace == "none":
                    warnings.simplefilter("ignore")
                args = self._inputs if are_several else (self._inputs,)
                run = run_forward(self._model, args, described=self._op_handles, copy_on_write=True)
            modules = dict(self._model.named_modules())
            self._stats = statistics.add_up(
                run.operators,
                modules,
                type(self)._measure if self._has_default_handles else lambda _: None,
                self._op_handles,
                by_caller=self._ancestor_mode == "caller",
            )
            if self._enable_warn_unsupported_ops:
                log_unsupported(self._stats.unsupported[""])
            idle = [name for name in self._stats.uncalled if type(modules[name]).forward not in _RUNS_NO_OP]
            if idle and self._enable_warn_uncalled_mods:
                logger.warning(
                    "These modules were never called, or ran no operator, and count as 0. What they ran "
                    "through a method such as forward() counts for the module that called it:\n%s",
                    ", ".join(sorted(idle)),
                )
        return self._stats


def log_unsupported(ops: Mapping[str, int]) -> None:
    for name, times in ops.items():
        logger.warning("Unsupported operator %s encountered %d time(s)", name, times)


def _chosen(method: str, mode: str, choices: tuple[str, ...]) -> str:
    if mode not in choices:
        raise ValueError(f"myext: {method} takes one of {', '.join(map(repr, choices))}, but got {mode!r}")
    return mode


class FlopCountAnalysis(Analysis):
    """The multiply-adds of one forward pass on this rank. It neither communicates nor changes the model.

    Args:
        model: the module to call. Of a DDP or DataParallel wrapper, the wrapped module is called.
        inputs: its argument, or a tuple of its arguments. They may be of any type.

    >>> import torch
    >>> flops = FlopCountAnalysis(torch.nn.Linear(10, 2), torch.ones(5, 10))
    >>> flops.total(), flops.by_operator()
    (100, Counter({'linear': 100}))
    """

    _measure = staticmethod(statistics.flops)


class ActivationCountAnalysis(Analysis):
    """The elements in the results of products and convolutions. In all else it is as `FlopCountAnalysis`.

    >>> import torch
    >>> ActivationCountAnalysis(torch.nn.Linear(10, 2), torch.ones(5, 10)).total()
    10
    """

    _measure = staticmethod(statistics.activations)


def flop_count(
    model: nn.Module, inputs: Any, supported_ops: Mapping[str, Handle | None] | None = None
) -> tuple[defaultdict[str, float], Counter[str]]:
    """Billions of multiply-adds by operator, and the unsupported operators. `supported_ops` are handles."""
    return _in_units(1e9, FlopCountAnalysis(model, inputs).set_op_handle(**(supported_ops or {})))


def activation_count(
    model: nn.Module, inputs: Any, supported_ops: Mapping[str, Handle | None] | None = None
) -> tuple[defaultdict[str, float], Counter[str]]:
    """Millions of activations by operator, and the unsupported operators. `supported_ops` are handles."""
    return _in_units(1e6, ActivationCountAnalysis(model, inputs).set_op_handle(**(supported_ops or {})))


def _in_units(unit: float, analysis: Analysis) -> tuple[defaultdict[str, float], Counter[str]]:
    counts = {name: count / unit for name, count in analysis.by_operator().items()}
    return defaultdict(float, counts), analysis.unsupported_ops()
