"""The inside of autograd.Function."""

import inspect
from typing import Any

from torch.autograd.function import Function, _SingleLevelFunction

# Up to torch 2.13 Function.apply is Python and ends in super().apply. Patching the base class there also
# reaches the aliases made earlier, as in `gather = Gather.apply`.
OWNER_OF_APPLY = _SingleLevelFunction if inspect.ismethod(Function.apply) else Function


def unpatched_apply(function: Any, replaced: Any) -> Any:
    """`function.apply` as it was before `replaced` was taken from `OWNER_OF_APPLY`."""
    if OWNER_OF_APPLY is Function:
        return replaced.__get__(None, function)
    return super(_SingleLevelFunction, function).apply  # type: ignore[misc]


def forward_takes_context(function: Any) -> bool:
    return function.setup_context is _SingleLevelFunction.setup_context
