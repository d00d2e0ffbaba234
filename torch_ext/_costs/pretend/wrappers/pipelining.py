"""Pipeline schedules. In their first step the stages vote on how to learn shapes, and exchange them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, schedules, stage

from torch_ext._backend import relabel
from torch_ext._compat.modes import unset_fake_temporarily
from torch_ext._compat.patch import Hooks
from torch_ext._costs.pretend.snapshot import Snapshot


def _before_step(snapshot: Snapshot, original: Callable, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
    if snapshot.is_new(schedule):
        snapshot.keep_all(schedule, but=["_has_backward"])  # `eval` has changed it, and puts it back itself.
        for each in filter(snapshot.is_new, getattr(schedule, "_stages", None) or [schedule._stage]):
            snapshot.keep_all(each)
            if hasattr(each, "_stage_meta"):
                each._stage_meta = copy.copy(each._stage_meta)
    return original(schedule, *args, **kwargs)


@contextmanager
def _voting(stages: list[Any]) -> Iterator[Snapshot]:
    """The vote runs on real tensors, for the log. Its result is as if every peer had voted like this rank."""
    with Snapshot() as snapshot, unset_fake_temporarily():
        for each in stages:
            snapshot.keep(each, ["device"])
            each.device = torch.device("cpu")
        yield snapshot


def _vote_by_all_reduce(
    snapshot: Snapshot, original: Callable, schedule: Any, stages: list[Any], *args: Any
) -> None:
    # torch holds no vote on a group called "fake", and demands all shapes instead.
    with _voting(stages) as undo:
        group = stages[0]._parent_group
        undo.callback(relabel.rename, group, relabel.name_of(group))
        relabel.rename(group, "myext")
        original(schedule, stages, *args)


def _vote_by_messages(
    snapshot: Snapshot, original: Callable, schedule: Any, stages: list[Any], has_backward: bool, *args: Any
) -> None:
    if not all(isinstance(each, PipelineStage) for each in stages):
        return original(schedule, stages, has_backward, *args)
    with _voting(stages):
        votes = None
        for each in stages:
            votes = each._warmup_forward_vote(has_backward, votes)
        for each in reversed(stages):
            votes = each._warmup_backward_result(votes)
    modes = stage.InferenceMode
    is_dynamic = any(modes.needs_dynamic(each._user_meta, has_backward) for each in stages)
    for each in stages:
        each._inference_mode = modes.DYNAMIC if is_dynamic else modes.STATIC


def _shapes_unknown(receiver: Any) -> RuntimeError:
    return RuntimeError(
        f"myext: stage {receiver.stage_index} would learn the shapes of its inputs from the stage before it, "
        "which does not run in a dry run. Pass input_args to its PipelineStage"
    )


def _infer_shapes(snapshot: Snapshot, original: Callable, receiver: Any, *args: Any) -> Any:
    index = receiver.stage_index
    if index > 0 and receiver.stage_index_to_group_rank[index - 1] != receiver.group_rank:
        raise _shapes_unknown(receiver)
    return original(receiver, *args)


def _receive_shapes(snapshot: Snapshot, original: Callable, receiver: Any, source: int) -> Any:
    given = receiver._user_meta
    if source > receiver.stage_index:
        gradients = tuple(
            dataclasses.replace(output, requires_grad=False) if output.requires_grad else None
            for output in receiver._stage_meta.outputs
        )
        shapes: Any = stage._StageBackwardMeta(backward_metas=given.output_grads or gradients)
    elif given.inputs is not None:
        inputs = tuple(
            dataclasses.replace(input, requires_grad=receiver.has_backward and input.dtype.is_floating_point)
            for input in given.inputs
        )
        shapes = stage._StageForwardMeta(forward_metas=inputs)
    else:
        raise _shapes_unknown(receiver)
    peer = receiver._resolve_peer_global_rank(source)
    dist.recv_object_list([shapes], peer, receiver.group, receiver.device)  # For the log.
    return shapes


def _fork_rng(snapshot: Snapshot, original: Callable, devices: Any = None, *args: Any, **kwargs: Any) -> Any:
    """torch 2.12's schedules take the device of a meta stage for a GPU."""
    return original(devices and [each for each in devices if each != torch.device("meta")], *args, **kwargs)


HOOKS: Hooks = {
    (schedules.PipelineScheduleSingle, "step"): _before_step,
    (schedules.PipelineScheduleMulti, "step"): _before_step,
}
PRETENCES: Hooks = {(PipelineStage, "_recv_meta"): _receive_shapes, (torch.random, "fork_rng"): _fork_rng}
if not hasattr(PipelineStage, "_recv_meta"):
    # torch 2.11 holds no vote, and sends no shapes to a stage that has them.
    PRETENCES = {(PipelineStage, "_shape_inference"): _infer_shapes}
elif hasattr(schedules._PipelineSchedule, "_warmup_p2p"):
    PRETENCES[schedules._PipelineSchedule, "_warmup_p2p"] = _vote_by_messages
else:  # From torch 2.15
    PRETENCES[schedules._PipelineSchedule, "_initialize_pipeline_distributed_state"] = _vote_by_all_reduce
