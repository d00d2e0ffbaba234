"""A rank's collectives and messages: logs each, and notes where the program waits for it."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ext._costs.plan.events import Group, Posted, Signature
from torch_ext._costs.plan.job import Job
from torch_ext._costs.plan.memory import Block
from torch_ext._costs.plan.places import current_place
from torch_ext._costs.plan.scopes import Scopes
from torch_ext._costs.plan.signatures import signature_of
from torch_ext._costs.plan.tensors import Tensors
from torch_ext._costs.plan.timeline import Timeline
from torch_ext._costs.plan.training import fsdp_module, is_pipelining
from torch_ext._costs.plan.values import Lazy, all_of
from torch_ext._costs.pretend.collective import measure
from torch_ext._graphs.calls.answers import answer
from torch_ext._graphs.calls.call import Call, finished_work
from torch_ext._graphs.calls.callers import frames, object_collective
from torch_ext._graphs.calls.groups import is_default
from torch_ext._text import spell_briefly


@dataclass
class Handle:
    posted: Posted
    tensors: list[Tensor]
    """A real work keeps them alive."""


class WatchedFuture(torch.futures.Future):
    """Finished already, but tells when it is waited for."""

    def __init__(self, result: Any, on_wait: Callable[[], Any]) -> None:
        super().__init__()
        self.set_result(result)
        self._on_wait = on_wait

    def wait(self) -> Any:
        self._on_wait()
        return self.value()

    def then(self, callback: Callable[[Any], Any]) -> torch.futures.Future:
        # A real callback runs after the call, and holds up nobody by waiting for it.
        return WatchedFuture(callback(WatchedFuture(self.value(), lambda: None)), self._on_wait)


class Calls:
    def __init__(self, rank: int, job: Job, timeline: Timeline, scopes: Scopes, tensors: Tensors) -> None:
        self._rank, self._job = rank, job
        self._timeline, self._scopes, self._tensors = timeline, scopes, tensors
        self._groups: dict[dist.ProcessGroup, tuple[Group, int]] = {}
        self._handles: weakref.WeakKeyDictionary[dist.Work, Handle] = weakref.WeakKeyDictionary()
        self._attended: weakref.WeakValueDictionary[Posted, Handle] = weakref.WeakValueDictionary()
        self.newest_work: dist.Work | None = None
        """Kept until the next op, so that the caller gets this object and no other for the same work."""

    def join(self, group: dist.ProcessGroup, name: str, members: Sequence[int]) -> None:
        label = f"#{name:.8}" if group.group_desc == "undefined" else group.group_desc
        shared = self._job.matcher.group(name, tuple(members), label)
        self._groups[group] = shared, members.index(self._rank)
        self.meet(group, Signature(f"new_group of {spell_briefly(members)}", "new_group"))

    def _group(self, group: dist.ProcessGroup) -> tuple[Group, int]:
        if is_default(group):
            return self._job.everyone, self._rank
        if group not in self._groups:
            raise RuntimeError("myext: this group was made outside the plan. Make it inside setup")
        return self._groups[group]

    def _posted(self, group: dist.ProcessGroup, kind: str, signature: Signature) -> Posted:
        shared, index = self._group(group)
        place, stream = current_place(), self._timeline.stream()
        return Posted(
            rank=self._rank,
            index=index,
            group=shared,
            kind=kind,
            signature=signature,
            place=place,
            stream=stream,
        )

    def meet(self, group: dist.ProcessGroup, signature: Signature) -> None:
        """A blocking step of setting up, which all members take together."""
        posted = self._posted(group, "barrier", signature)
        self._job.post(posted)
        self._timeline.wait(posted)

    def start(self, call: Call, *, is_real: bool) -> dist.Work:
        """`is_real` if torch itself will read the tensors, as it does pickles and DDP's order of buckets."""
        group, index = self._group(call.group)
        carries_objects = is_real and object_collective() is not None
        if not is_real:
            outputs, inputs = (
                [self._tensors.adopt(t, None) for t in each] for each in (call.outputs, call.inputs)
            )
            call = replace(call, outputs=outputs, inputs=inputs)
        values = [Lazy(value=each.clone()) if is_real else self._tensors.lazy(each) for each in call.inputs]
        if not carries_objects:
            answer(call, len(group.members), index)  # On fake tensors it only checks the arguments.

        posted = self._posted(call.group, call.form.kind, signature_of(call, group.members, index))
        posted.peer = group.members[call.peer] if "peer" in call.form.fields else None
        posted.tag, posted.splits, posted.values = call.tag, call.input_splits, values
        blocks = [
            block for each in (*call.inputs, *call.outputs) if (block := self._tensors.memory.find(each))
        ]
        self.settle(blocks)
        if self._timeline.is_measuring:
            self._measure(posted, call, blocks)
        if posted.peer is not None and is_pipelining(frames()) and self._rank in self._job.enlisted:
            self._job.enlist(group.members)  # A stage's time is mostly that of the others.
        self._job.post(posted)
        if carries_objects or not call.async_op or call.form.name == "monitored_barrier":
            self._timeline.wait(posted)

        results = self._job.results(posted, call)
        if carries_objects:
            self._deliver(call.outputs, results)
        for output, value in zip(call.outputs, results, strict=True):
            if not is_real and (block := self._tensors.memory.find(output)):
                block.write(output, value)
                block.phase, block.pending = posted.phase, (*block.pending, posted)
        self.newest_work = finished_work(call.outputs)
        self._handles[self.newest_work] = self._attended[posted] = Handle(posted, call.inputs)
        return self.newest_work

    def _deliver(self, outputs: list[Tensor], results: list[Lazy | None]) -> None:
        if (values := self._job.read(self._rank, Lazy(lambda: all_of(results)))) is None:
            raise self._tensors.refuse("it expects objects, and a peer sends that tensor")
        for output, value in zip(outputs, values, strict=True):
            output.copy_(value.view_as(output))

    def _measure(self, posted: Posted, call: Call, blocks: list[Block]) -> None:
        sharded = fsdp_module(frames())
        module = self._scopes.module() if sharded is None else self._scopes.name_of(sharded)
        posted.cost = measure(call, posted.group.members, posted.index, module)
        phase = self._scopes.phase()
        # Between modules a call belongs to the phase that made its data, or that goes on to use it.
        posted.phase = phase or (blocks[0].phase if blocks and call.inputs else "forward")
        for block in blocks:
            if sharded is not None:
                block.mark("buffers")
            if phase is None and not call.inputs:
                block.received_by = posted

    def posted_for(self, work: dist.Work) -> Posted | None:
        return self._handles[work].posted if work in self._handles else None

    def settle(self, blocks: Iterable[Block]) -> tuple[Posted, ...]:
        """Waits for the calls behind these storages whose work Python does not hold, and returns the others.

        C++ waits unseen, as in DDP's reducer, but it has to before the result is used.
        """
        attended: dict[Posted, None] = {}
        for block in blocks:
            if block.pending:
                for posted in block.pending:
                    if posted not in self._attended:
                        self._timeline.wait(posted)
                block.pending = tuple(posted for posted in block.pending if not posted.is_waited_for)
                attended.update(dict.fromkeys(block.pending))
        return tuple(attended)
