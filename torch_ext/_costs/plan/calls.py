"""A rank's collectives and messages: logs each, and notes where the program waits for it."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch.distributed as dist
from torch import Tensor

from torch_ext._costs.plan.events import Group, Posted, Signature
from torch_ext._costs.plan.exchange import COMBINE
from torch_ext._costs.plan.link import Link
from torch_ext._costs.plan.memory import Block
from torch_ext._costs.plan.scopes import Scopes
from torch_ext._costs.plan.signatures import signature_of
from torch_ext._costs.plan.source_lines import current_line
from torch_ext._costs.plan.tensors import Tensors
from torch_ext._costs.plan.timeline import Timeline
from torch_ext._costs.plan.training import fsdp_module, is_pipelining
from torch_ext._costs.plan.values import SMALL_BYTES, Lazy, Output, received
from torch_ext._costs.plan.wire import Payload
from torch_ext._costs.pretend.collective import measure
from torch_ext._graphs.calls.call import Call
from torch_ext._graphs.calls.callers import object_collective
from torch_ext._graphs.calls.flows import Flow, flow_of
from torch_ext._graphs.calls.groups import is_default
from torch_ext._graphs.calls.work import finished_work
from torch_ext._text import spell_briefly


@dataclass
class Handle:
    posted: Posted
    tensors: list[Tensor]
    """A real work keeps them alive."""


class Calls:
    def __init__(
        self, rank: int, world_size: int, link: Link, timeline: Timeline, scopes: Scopes, tensors: Tensors
    ) -> None:
        self._rank, self._link, self._numbers = rank, link, itertools.count()
        self._everyone = Group("default", tuple(range(world_size)), "default")
        self._pipelines: set[Group] = set()
        self._timeline, self._scopes, self._tensors = timeline, scopes, tensors
        self._groups: dict[dist.ProcessGroup, tuple[Group, int]] = {}
        self._handles: weakref.WeakKeyDictionary[dist.Work, Handle] = weakref.WeakKeyDictionary()
        self._attended: weakref.WeakValueDictionary[Posted, Handle] = weakref.WeakValueDictionary()
        self.newest_work: dist.Work | None = None
        """Kept until the next op, so that the caller gets this object and no other for the same work."""

    def join(self, group: dist.ProcessGroup, name: str, members: Sequence[int]) -> None:
        label = f"#{name:.8}" if group.group_desc == "undefined" else group.group_desc
        shared = Group(name, tuple(members), label)
        self._groups[group] = shared, members.index(self._rank)
        self.meet(group, Signature(f"new_group of {spell_briefly(members)}", "new_group"))

    def _group(self, group: dist.ProcessGroup) -> tuple[Group, int]:
        if is_default(group):
            return self._everyone, self._rank
        if group not in self._groups:
            raise RuntimeError("myext: this group was made outside the plan. Make it inside setup")
        return self._groups[group]

    def _posted(self, group: dist.ProcessGroup, kind: str, signature: Signature) -> Posted:
        shared, index = self._group(group)
        return Posted(
            rank=self._rank,
            index=index,
            number=next(self._numbers),
            group=shared,
            kind=kind,
            signature=signature,
            line=current_line(),
            stream=self._timeline.stream(),
        )

    def _post(self, posted: Posted) -> None:
        self._timeline.log.append(posted)
        if not self._link.is_planned:
            self._link.ask("posted")

    def meet(self, group: dist.ProcessGroup, signature: Signature) -> None:
        """A blocking step of setting up, which all members take together."""
        posted = self._posted(group, "barrier", signature)
        self._post(posted)
        self._timeline.wait(posted)

    def start(self, call: Call, *, is_real: bool) -> dist.Work:
        """`is_real` if torch itself will read the tensors, as it does pickles and DDP's order of buckets."""
        group, index = self._group(call.group)
        flow = flow_of(call, len(group.members), index)
        if not is_real:
            outputs, inputs = (
                [self._tensors.adopt(t, None) for t in each] for each in (call.outputs, call.inputs)
            )
            call = replace(call, outputs=outputs, inputs=inputs)
        posted = self._posted(call.group, call.form.kind, signature_of(call, flow, group.members))
        posted.peer = group.members[call.peer] if "peer" in call.form.fields else None
        posted.tag, posted.flow, posted.reduce_op = call.tag, flow, call.reduce_op
        posted.values = [self._value_of(each, is_real) for each in call.inputs] if flow.gives else ()
        blocks = self._tensors.memory.blocks_of([*call.inputs, *call.outputs])
        self.settle(blocks)
        if self._timeline.is_measuring:
            self._measure(posted, call, blocks)
        is_new_peer = posted.peer is not None and self._link.is_planned and group not in self._pipelines
        if is_new_peer and is_pipelining():
            self._pipelines.add(group)
            self._link.ask("pipeline", group)
        self._post(posted)
        if (is_real and object_collective()) or not call.async_op or call.form.name == "monitored_barrier":
            self._timeline.wait(posted)
            if posted.kind == "barrier":
                self._link.ask("barrier", posted)

        is_written = flow.takes is not None and not (posted.kind == "broadcast" and flow.gives)
        if is_real and is_written:
            self._deliver(posted, call)
        elif not is_real:
            self._note_results(posted, call, flow, is_written)
        self.newest_work = finished_work(call.outputs)
        self._handles[self.newest_work] = self._attended[posted] = Handle(posted, call.inputs)
        return self.newest_work

    def _value_of(self, tensor: Tensor, is_real: bool) -> Lazy | None:
        if is_real:
            return Payload(value=tensor.clone())
        return self._tensors.lazy(tensor) if not tensor.is_sparse and tensor.nbytes <= SMALL_BYTES else None

    def _note_results(self, posted: Posted, call: Call, flow: Flow, is_written: bool) -> None:
        # Peers that run the same code know no more than this rank, and need not run to say so.
        is_known = flow.source is not None or (all(posted.values) and call.reduce_op in COMBINE)
        guess = min((block.guess for block in self._tensors.memory.blocks_of(call.inputs)), default=1.0)
        for at, output in enumerate(call.outputs):
            if block := self._tensors.memory.find(output):
                if is_written:
                    is_sent = is_known and output.nbytes <= SMALL_BYTES
                    block.write(output, received(Output(self._rank, posted.number, at)) if is_sent else None)
                    block.guess = guess if flow.gives else block.guess
                block.phase, block.pending = posted.phase, (*block.pending, posted)

    def _deliver(self, posted: Posted, call: Call) -> None:
        if posted.kind == "all_reduce" and all(each.all() for each in call.inputs):
            return  # DDP asks which parameters any rank has used, and this one has used them all.
        values = self._link.ask(
            "read", [Output(self._rank, posted.number, at) for at in range(len(call.outputs))]
        )
        if values is None:
            raise self._tensors.refuse("it expects objects, and a peer sends that tensor")
        for output, value in zip(call.outputs, values, strict=True):
            output.copy_(value.view_as(output))

    def source_of(self, recv: Posted) -> int:
        """The sender's index in the group."""
        return self._link.ask("source", recv) if recv.peer is None else recv.group.members.index(recv.peer)

    def _measure(self, posted: Posted, call: Call, blocks: list[Block]) -> None:
        sharded = fsdp_module()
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
