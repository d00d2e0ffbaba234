"""torch's own aids: TORCH_DISTRIBUTED_DEBUG and the profiler."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.profiler import ProfilerActivity, profile

from tests.integration.training import CPU_ONLY, assert_all_match, make_model, train
from tests.ranks import init_group, run_ranks


def run_with_debug_detail(body):
    def start(rank):
        dist.set_debug_level_from_env()  # torch was imported before this rank got its environment.
        init_group(rank, 2)
        return body(rank)

    return run_ranks(start, 2, backend=None, env={**CPU_ONLY, "TORCH_DISTRIBUTED_DEBUG": "DETAIL"})


def test_ddp_trains_under_debug_detail():
    results = run_with_debug_detail(
        lambda rank: train(DDP(make_model(), process_group=dist.new_group()), rank, 2)
    )
    assert_all_match(results, train(make_model()))


def test_debug_detail_reports_a_mismatch_in_torchs_words():
    def body(rank):
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(torch.ones(2 + rank))

    run_with_debug_detail(body)


def profiled_microseconds(action):
    """Returns the name and duration of each of our events."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        action()
    events = [event for event in profiler.events() if event.name.startswith("myext:")]
    return [(event.name, event.time_range.elapsed_us()) for event in events]


@pytest.mark.parametrize("async_op", [False, True])
def test_the_profiler_shows_each_collective_once(async_op):
    def body(rank):
        tensor, parts = torch.ones(4), [torch.ones(4), torch.ones(4)]
        root_parts = parts if rank == 0 else None
        arguments_of = {
            "all_reduce": [tensor],
            "broadcast": [tensor, 0],
            "reduce": [tensor, 0],
            "all_gather": [parts, tensor],
            "gather": [tensor, root_parts],
            "scatter": [tensor, root_parts, 0],
            "reduce_scatter": [tensor, parts],
            "all_to_all": [parts, [tensor, tensor]],
            "barrier": [],
        }

        def call_all():
            for name, arguments in arguments_of.items():
                if work := getattr(dist, name)(*arguments, async_op=async_op):
                    work.wait()
            dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, 0)

        events = profiled_microseconds(call_all)
        assert [name for name, _ in events] == [
            f"myext:{name}" for name in [*arguments_of, ("send", "recv")[rank]]
        ]
        assert all(duration > 0 for _, duration in events), events

    run_ranks(body, 2)


def test_an_event_lasts_until_its_collective_is_done():
    def body(rank):
        side = dist.new_group(backend="gloo")

        def reduce_with_rank_1_held_back():
            if rank == 1:
                dist.barrier(side)
            work = dist.all_reduce(torch.ones(4), async_op=True)
            if rank == 0:
                time.sleep(0.1)
                dist.barrier(side)
            work.wait()

        return profiled_microseconds(reduce_with_rank_1_held_back)

    [(name, duration)] = run_ranks(body, 2)[0]
    assert name == "myext:all_reduce"
    assert duration > 90_000
