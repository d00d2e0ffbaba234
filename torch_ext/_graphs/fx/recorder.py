"""Puts the calls of one graph into it, as ops."""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ext._compat.dispatch import outside_all_modes
from torch_ext._graphs import adapters
from torch_ext._graphs.calls.call import Call, plain_factor
from torch_ext._graphs.fx.functional import as_functional
from torch_ext._graphs.fx.ops import OPS
from torch_ext._graphs.fx.work import CapturedWork

_OWN_ARGUMENTS = ("factor", "output_splits", "input_splits")


class Recorder:
    def __init__(self) -> None:
        self.works: list[CapturedWork] = []
        self._batches: dict[str, list[CapturedWork]] = {}  # The calls of each group's open batch.

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Adds one node. Under make_fx, calling the op does that."""
        return op(*args, **kwargs)

    def record(self, call: Call) -> CapturedWork | None:
        """Returns what the group's method would."""
        adapters.prepare_compilers()
        if any(tensor.layout != torch.strided for tensor in (*call.outputs, *call.inputs)):
            raise RuntimeError(f"myext: cannot capture {call.form.kind} of a sparse tensor. Use to_dense()")
        batch = self._batches.get(call.group.group_name)
        if batch is None and (results := as_functional(call, self.emit)):
            self._write(call.outputs, results)
            return CapturedWork(call.form.kind, call.outputs, None)
        work = self._track(call.form.kind, self._start(call), call.outputs)
        if batch is not None:
            batch.append(work)
        elif not call.async_op or call.form.name == "monitored_barrier":
            work.wait()
        return None if call.form.name == "monitored_barrier" else work

    def start_batch(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.emit(OPS.start_batch.default, group.group_name, torch.device(device).type)
        self._batches[group.group_name] = []

    def end_batch(self, group: dist.ProcessGroup, device: torch.device) -> CapturedWork:
        handle = self.emit(OPS.end_batch.default, group.group_name, torch.device(device).type)
        members = self._batches.pop(group.group_name)

        def record_wait(timeout_ms: int) -> None:
            self.emit(OPS.wait_only.default, handle, timeout_ms, None)
            for member in members:
                member.wait()

        return CapturedWork("batch", [output for member in members for output in member.outputs], record_wait)

    def unfinished(self) -> list[CapturedWork]:
        """The calls whose results the graph would lack, were it to end here."""
        return [work for work in self.works if work.is_pending and work.outputs]

    def _start(self, call: Call) -> Tensor:
        with outside_all_modes():
            factor = plain_factor(call.factor) if type(call.factor) is Tensor else call.factor
        if isinstance(factor, float):
            factor = self.emit(
                torch.ops.aten.scalar_tensor.default, factor, dtype=torch.float64, device=torch.device("cpu")
            )
        options = {name: getattr(call, name) for name in call.form.fields if name not in _OWN_ARGUMENTS}
        return self.emit(
            OPS.start.default,
            call.form.name,
            call.outputs or None,
            None if call.form.is_in_place else call.inputs or None,
            call.group.group_name,
            factor,
            call.output_splits or None,
            call.input_splits or None,
            json.dumps(options),
        )

    def _track(self, kind: str, handle: Tensor, outputs: list[Tensor]) -> CapturedWork:
        def record_wait(timeout_ms: int) -> None:
            if outputs:
                self._write(outputs, self.emit(OPS.wait.default, handle, outputs, timeout_ms, None))
            else:
                self.emit(OPS.wait_only.default, handle, timeout_ms, None)

        self.works.append(CapturedWork(kind, outputs, record_wait))
        return self.works[-1]

    def _write(self, outputs: list[Tensor], results: list[Tensor]) -> None:
        for output, result in zip(outputs, results, strict=True):
            self.emit(OPS.write_.default, output, result)
