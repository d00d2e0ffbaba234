"""Takes pretend data back out of a model that fvcore or mmengine has counted.

They run the model itself, which may store what a collective gave it, as MoCo's queue does.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.jit._trace import ONNXTracedModule

from torch_ext._compat import temporary
from torch_ext._compat.copies import keep_bindings, keep_items, keep_values
from torch_ext._compat.dispatch import outside_all_modes, tracer_paused
from torch_ext._compat.patch import Patch
from torch_ext._graphs.calls.local import BEFORE_ANSWER


class _Count:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._undo = ExitStack()
        self._is_answered = False
        self._keep(model.buffers())
        for module in model.modules():
            # All attributes, since a flag may say that a buffer is filled.
            attributes = [value for value in vars(module).values() if value is not module._parameters]
            for items in (vars(module), *(each for each in attributes if type(each) in (dict, list))):
                keep_items(self._undo, items)
            self._keep(attributes)

    def before_answer(self) -> None:
        """Weights are copied only now, so that a count without collectives does not pay for them."""
        if not self._is_answered:
            self._is_answered = True
            self._keep(self._model.parameters())

    def finish(self) -> None:
        if self._is_answered:
            with outside_all_modes():
                self._undo.close()

    def _keep(self, values: Iterable[Any]) -> None:
        with tracer_paused(), outside_all_modes():
            tensors = (each for each in values if isinstance(each, Tensor) and not nn.parameter.is_lazy(each))
            for tensor in tensors:
                for data in keep_bindings(self._undo, tensor):
                    keep_values(self._undo, data)


def _trace(original: Callable[..., Any], traced: nn.Module, *args: Any, **kwargs: Any) -> Any:
    count = _Count(traced)
    try:
        with temporary.variable(BEFORE_ANSWER, count.before_answer):
            return original(traced, *args, **kwargs)
    finally:
        count.finish()


PATCHES = [Patch.wrapping(ONNXTracedModule, "forward", _trace)]
