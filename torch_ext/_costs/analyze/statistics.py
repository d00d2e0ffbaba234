"""Adds up FLOPs, activations and parameters by module, under fvcore's names."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import nn

from torch_ext._costs.counter.operators import CONVOLUTION, FUSED_ATTENTION, Operator
from torch_ext._costs.counter.values import get_shape

Handle = Callable[[list[Any], list[Any]], Any]
"""Gets an operator's inputs and outputs, and returns a number or a Counter."""
Measure = Callable[[Operator], int | None]
"""What an operator counts as if it has no handle. None if it is not supported."""

# Neither counted nor listed as unsupported. They are those that fvcore passes over, and in the last line what
# the tracer hid: steps of `torch.tensor`, `numpy` and `deepcopy`, and an index that selects everything.
_PASSED_OVER = frozenset(
    f"aten::{name}"
    for name in """
        view reshape flatten squeeze unsqueeze unsqueeze_ expand permute transpose t detach contiguous
        select slice narrow chunk split split_with_sizes unbind index gather nonzero
        cat stack roll constant_pad_nd copy_ index_put_ masked_fill to type_as dropout
        arange empty zeros ones full zeros_like full_like new_empty new_zeros new_full
        eq ge gt __and__ bitwise_not max clamp clamp_ relu relu_ floor floor_divide remainder
        lift_fresh detach_ resolve_conj resolve_neg alias resize_ set_""".split()  # noqa: SIM905
)
# fvcore supports these even where they multiply nothing, as in an einsum that only transposes.
_PRODUCTS = frozenset({CONVOLUTION, *(f"aten::{name}" for name in ("linear", "matmul", "einsum"))})
_CONVOLUTION_OR_QUANTIZED = re.compile(r"aten::_(conv)olution$|quantized::(conv|linear|batch_norm)")


@dataclass
class Statistics:
    """By module name. A module includes its submodules."""

    counts: dict[str, Counter[str]]
    unsupported: dict[str, Counter[str]]
    uncalled: set[str]
    heavy: Counter[str]
    """The model's unsupported operators that may do much work."""

    def totals(self) -> dict[str, int]:
        return {module: sum(counts.values()) for module, counts in self.counts.items()}


def flops(operator: Operator) -> int | None:
    if operator.cost is None:
        return 0 if operator.name in _PRODUCTS else None
    return (operator.cost.products + operator.cost.per_element) // 2


def activations(operator: Operator) -> int | None:
    """The elements in the result of a product or a convolution."""
    if operator.name not in _PRODUCTS and not (operator.cost and operator.cost.products):
        return None
    if operator.name != FUSED_ATTENTION:
        return operator.result_size
    # In training these are four projections and the attention, whose scores are apart if they are returned.
    tokens = get_shape(operator.inputs[0])
    heads, has_scores = operator.inputs[4].toIValue(), operator.inputs[10].toIValue()
    return 5 * operator.result_size + (heads * tokens[0] * tokens[1] ** 2 if tokens and has_scores else 0)


def owners(module: str) -> list[str]:
    """The names from the model's down to `module`: "a.b" gives "", "a" and "a.b"."""
    parts = module.split(".") if module else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def parameter_count(model: nn.Module) -> defaultdict[str, int]:
    """The elements of each parameter, and of all parameters in each module, by name. The model is "".

    A shared parameter counts once, under its first name. A DTensor counts whole.

    >>> import torch
    >>> dict(parameter_count(torch.nn.Linear(3, 2)))
    {'': 8, 'weight': 6, 'bias': 2}
    """
    counts: defaultdict[str, int] = defaultdict(int)
    for name, parameter in model.named_parameters():
        for owner in owners(name):
            counts[owner] += parameter.numel()
    return counts


def add_up(
    operators: list[Operator],
    modules: Iterable[str],
    measure: Measure,
    handles: Mapping[str, Handle | None] | None = None,
    *,
    by_caller: bool = False,
) -> Statistics:
    """An operator belongs to the innermost running module and its owners, or else to all running modules."""
    names = list(modules)
    counts: dict[str, Counter[str]] = {name: Counter() for name in names}
    unsupported: dict[str, Counter[str]] = {name: Counter() for name in names}

    @functools.cache
    def ancestors(running: tuple[str, ...]) -> set[str]:
        return counts.keys() & (("", *running) if by_caller else owners(running[-1] if running else ""))

    entries = list(_entries(operators, measure, handles or {}))
    for operator, amounts in entries:
        for module in ancestors(operator.modules):
            if amounts is None:
                unsupported[module][operator.name] += 1
            else:
                counts[module] += amounts
    uncalled = set(names)
    for running in set(_running_modules(operators)):
        uncalled -= {*running, *ancestors(running)}
    heavy = Counter(
        operator.name for operator, amounts in entries if amounts is None and operator.is_incomplete
    )
    return Statistics(counts, unsupported, uncalled, heavy)


def _running_modules(operators: list[Operator]) -> Iterator[tuple[str, ...]]:
    for operator in operators:
        yield operator.modules
        yield from _running_modules(operator.parts or [])


def _entries(
    operators: list[Operator], measure: Measure, handles: Mapping[str, Handle | None]
) -> Iterator[tuple[Operator, Counter[str] | None]]:
    """Each operator with its counts, or with None if it is unsupported."""
    for operator in operators:
        if operator.name in handles:
            if (handle := handles[operator.name]) is not None:
                yield operator, _checked(operator.name, handle(operator.inputs, operator.outputs))
            continue
        parts = list(_entries(operator.parts or [], measure, handles))
        # A Function in which nothing counts is listed itself, since it may launch a kernel of its own.
        if any(amounts is not None for _, amounts in parts):
            yield from parts
        elif operator.parts is None and (amount := measure(operator)) is not None:
            yield operator, Counter({_label(operator.name): amount})
            if operator.is_incomplete:
                yield operator, None
        elif operator.name not in _PASSED_OVER and not operator.is_plumbing:
            yield operator, None


def _label(name: str) -> str:
    match = _CONVOLUTION_OR_QUANTIZED.match(name)
    return match[1] or match[2] if match else name.partition("::")[2]


def _checked(name: str, returned: Any) -> Counter[str]:
    amounts = returned if isinstance(returned, Mapping) else {name.partition("::")[2]: returned}
    for amount in amounts.values():
        if not isinstance(amount, Real) or getattr(amount, "itemsize", 8) < 8:
            raise ValueError(
                f"myext: the handle of {name} must count in int, float or their 64-bit kin, "
                f"not {type(amount).__name__}"
            )
    return Counter(amounts)
