"""A slow or stopped rank is waited for, and at the timeout it is named with what it last ran."""
# ruff: noqa: E501 - pinned output cannot be wrapped

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import torch_ext
from tests.faults.jobs import (
    LARGE,
    MOMENT,
    await_marks,
    backend_of,
    common,
    error_of,
    gather_pids,
    mark,
    near_and_far,
    on_one_host_and_two,
    stop,
)
from tests.ranks import job_folder, run_placed
from tests.torchscript import needs_torchscript

SHORT = timedelta(seconds=0.3)


def shorten_timeout():
    dist.group.WORLD.set_timeout(SHORT)


def give_up_on(work):
    """Raises what `wait(SHORT)` does, less the line that sets it apart from the group's timeout."""
    message, _, last_line = error_of(work.wait, SHORT).rpartition("\n")
    assert last_line == "The call is still pending, and may be waited for again."
    assert torch_ext.group_info().error is None
    dist.group.WORLD.abort()
    raise dist.DistBackendError(message)


def without_rank_2(placement, call, punctual=(), stopped=False):
    """Rank 0 makes the call, once the `punctual` ranks are in an all_reduce. Returns their error."""

    def body(rank):
        pids = gather_pids()
        if rank in punctual:
            work = dist.all_reduce(torch.ones(4), async_op=True)
            while len(torch_ext.group_info().recent) < 2:
                time.sleep(0.005)
        mark(rank)
        if rank != 0:
            message = error_of(work.wait) if rank in punctual else None
            return None if "called abort" in str(message) else message
        await_marks(*range(len(placement)))
        if stopped:
            stop(pids[2])
        start = time.monotonic()
        message = error_of(call)
        assert time.monotonic() - start >= SHORT.total_seconds()
        return message

    return common(run_placed(body, placement, casualties=[2] if stopped else []))


def set_timeout():
    shorten_timeout()
    dist.all_reduce(torch.ones(4))


def set_timeout_and_await_a_future():
    shorten_timeout()
    dist.all_reduce(torch.ones(4), async_op=True).get_future().wait()


def timeout_of_the_call():
    options = dist.AllreduceOptions()
    options.timeout = SHORT
    dist.group.WORLD.allreduce([torch.ones(4)], options).wait()


def timeout_of_wait():
    give_up_on(dist.all_reduce(torch.ones(4), async_op=True))


@on_one_host_and_two
@pytest.mark.parametrize(
    "call", [set_timeout, set_timeout_and_await_a_future, timeout_of_the_call, timeout_of_wait]
)
def test_a_collective_names_the_rank_that_did_not_arrive(placement, call):
    assert_expected_inline(
        without_rank_2(placement, call, punctual=[1]),
        """\
myext: rank 2 did not arrive within the timeout of 0.3 s for collective 2 of group "default" (ranks 0-2)
  waiting in: all_reduce SUM float32[4]
  rank 2: last ran all_gather int64[1] (collective 1)""",
    )


@on_one_host_and_two
def test_the_timeout_that_a_group_is_made_with(placement):
    def body(rank):
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=2))
        if rank == 2:
            return await_marks("raised")
        message = error_of(dist.barrier, group)
        mark("raised")
        return message

    assert_expected_inline(
        common(run_placed(body, placement)),
        """\
myext: rank 2 did not arrive within the timeout of 2 s for collective 1 of group "1" (ranks 0-2)
  waiting in: barrier
  rank 2: last ran nothing""",
    )


@pytest.mark.parametrize("placement", ["aaaa", "abbb"])
def test_monitored_barrier_names_every_missing_rank(placement):
    message = without_rank_2(placement, lambda: dist.group.WORLD.monitored_barrier(SHORT))
    assert_expected_inline(
        message,
        """\
myext: ranks 1, 2, 3 did not arrive within the timeout of 0.3 s for collective 2 of group "default" (ranks 0-3)
  waiting in: barrier
  ranks 1, 2, 3: last ran all_gather int64[1] (collective 1)
Rank 0 timed out in monitoredBarrier. Ranks 1, 2, 3 failed to pass monitoredBarrier.""",
    )


@on_one_host_and_two
def test_monitored_barrier_passes_when_all_come(placement):
    def body(rank):
        time.sleep(rank * MOMENT)
        mark(rank)
        dist.group.WORLD.monitored_barrier(timedelta(seconds=30), wait_all_ranks=True)
        return len(list(job_folder().glob("mark-*")))

    assert run_placed(body, placement) == [3, 3, 3]


def recv_with_group_timeout():
    shorten_timeout()
    dist.recv(torch.ones(4), 2)


def recv_with_wait_timeout():
    give_up_on(dist.irecv(torch.ones(4), 2))


def recv_by_future():
    shorten_timeout()
    dist.irecv(torch.ones(4), 2).get_future().wait()


@on_one_host_and_two
@pytest.mark.parametrize("call", [recv_with_group_timeout, recv_with_wait_timeout, recv_by_future])
def test_a_recv_names_the_rank_that_did_not_send(placement, call):
    assert_expected_inline(
        without_rank_2(placement, call),
        """\
myext: rank 2 did not arrive within the timeout of 0.3 s for recv in group "default" (ranks 0-2)
  waiting in: recv float32[4] from rank 2
  rank 2: last ran all_gather int64[1] (collective 1)""",
    )


@pytest.mark.parametrize("placement", ["aaa", "abb"])
def test_a_stopped_rank_is_late_and_not_dead(placement):
    assert_expected_inline(
        without_rank_2(placement, timeout_of_wait, punctual=[1], stopped=True),
        """\
myext: rank 2 did not arrive within the timeout of 0.3 s for collective 2 of group "default" (ranks 0-2)
  waiting in: all_reduce SUM float32[4]
  rank 2: last ran all_gather int64[1] (collective 1)""",
    )


@pytest.mark.between_hosts
def test_a_stopped_leader_is_blamed_and_not_those_that_wait_for_it():
    assert_expected_inline(
        without_rank_2("aabb", timeout_of_wait, punctual=[1, 3], stopped=True),
        """\
myext: rank 2 did not arrive within the timeout of 0.3 s for collective 2 of group "default" (ranks 0-3)
  waiting in: all_reduce SUM float32[4]
  rank 2: does not answer: it is stopped, or the network is cut""",
    )


@on_one_host_and_two
def test_a_stopped_rank_that_continues_breaks_nothing(placement):
    def body(rank):
        pids = gather_pids()
        total = torch.ones(1)
        if rank == 2:
            await_marks("stopped")
        if rank == 0:
            stop(pids[2])
            mark("stopped")
            threading.Timer(1.2, os.kill, [pids[2], signal.SIGCONT]).start()
        dist.all_reduce(total)
        return total.item()

    assert run_placed(body, placement) == [3, 3, 3]


@pytest.mark.parametrize("placement", ["aaa", "abb"])
def test_any_source_recv_names_all_who_could_have_sent(placement):
    assert_expected_inline(
        without_rank_2(placement, lambda: give_up_on(dist.irecv(torch.ones(4)))),
        """\
myext: ranks 1, 2 did not arrive within the timeout of 0.3 s for recv in group "default" (ranks 0-2)
  waiting in: recv float32[4] from any rank
  ranks 1, 2: last ran all_gather int64[1] (collective 1)""",
    )


@on_one_host_and_two
def test_the_late_rank_learns_of_the_timeout_when_it_comes(placement):
    def body(rank):
        if rank == 2:
            await_marks(0, 1)
        message = error_of(set_timeout)
        mark(rank)
        return message, backend_of().get_error().name

    messages, kinds = zip(*run_placed(body, placement), strict=True)
    assert common(messages).startswith("myext: rank 2 did not arrive")
    assert set(kinds) == {"TIMEOUT"}


@near_and_far
@pytest.mark.parametrize("kind", ["collective", "recv", "send"])
def test_a_wait_that_ran_out_may_be_repeated(placement, kind):
    def body(rank):
        tensor = torch.full((LARGE,), rank + 1.0)
        sends = (kind == "send") == (rank == 0)
        if rank == 1:
            await_marks("gave up")
        if kind == "collective":
            work = dist.all_reduce(tensor, async_op=True)
        else:
            work = (dist.isend if sends else dist.irecv)(tensor, 1 - rank)
        if rank == 0:
            for _ in range(2):
                assert "still pending" in error_of(work.wait, timedelta(seconds=0.05))
            assert not work.is_completed()
            mark("gave up")
        work.wait()
        dist.barrier()
        return tensor.unique().item()

    assert run_placed(body, placement) == [{"collective": 3, "recv": 2, "send": 1}[kind]] * 2


@near_and_far
def test_the_groups_timeout_still_ends_a_collective_but_a_longer_wait_extends_a_recv(placement):
    def body(rank):
        dist.barrier()
        if rank == 1:
            time.sleep(3 * SHORT.total_seconds())
            return dist.send(torch.ones(1), 0)
        shorten_timeout()
        dist.irecv(torch.zeros(1), 1).wait(timedelta(seconds=30))
        error_of(dist.barrier(async_op=True).wait, timedelta(seconds=30))
        return torch_ext.group_info().error

    assert "within the timeout of 0.3 s" in run_placed(body, placement)[0]


@near_and_far
def test_a_group_can_be_destroyed_after_a_wait_ran_out(placement):
    def body(rank):
        if rank == 0:
            work = dist.barrier(async_op=True)
            error_of(work.wait, SHORT)
            dist.destroy_process_group()
            return error_of(work.wait)

    assert "ended with operations pending" in run_placed(body, placement)[0]


@near_and_far
def test_a_group_and_a_posted_recv_may_idle_past_the_timeout(placement):
    def body(rank):
        room = torch.zeros(1)
        work = dist.irecv(room, 1) if rank == 0 else None
        shorten_timeout()
        time.sleep(3 * SHORT.total_seconds())
        dist.group.WORLD.set_timeout(timedelta(seconds=30))
        dist.barrier()
        work.wait() if work else dist.send(torch.ones(1), 0)
        return room.item()

    assert run_placed(body, placement) == [1, 0]


@needs_torchscript
def test_a_trace_on_one_rank_alone_is_pointed_to_dry_run():
    def reduce(tensor):
        dist.all_reduce(tensor)
        return tensor

    def trace():
        shorten_timeout()
        torch.jit.trace(reduce, torch.ones(4), check_trace=False)

    assert_expected_inline(
        without_rank_2("aaa", trace),
        """\
myext: ranks 1, 2 did not arrive within the timeout of 0.3 s for collective 2 of group "default" (ranks 0-2)
  waiting in: all_reduce SUM float32[4]
  ranks 1, 2: last ran all_gather int64[1] (collective 1)
rank 0 was inside torch.jit.trace, which really communicates. Trace on every rank with the same check_trace, or trace on one rank inside `with torch_ext.dry_run():`.""",
    )
