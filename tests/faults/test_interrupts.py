"""A blocked rank sleeps, and Ctrl-C wakes it."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

from tests.faults.jobs import (
    LARGE,
    MOMENT,
    await_marks,
    common,
    ddp_loss,
    error_of,
    mark,
    near_and_far,
    on_one_host_and_two,
)
from tests.ranks import run_placed

# Each starts what it needs on all ranks, and returns a call that blocks on rank 0 until rank 1 joins.
BLOCKERS = {
    "blocking call": lambda: dist.barrier,
    "wait": lambda: lambda: dist.barrier(async_op=True).wait(),
    "future": lambda: lambda: dist.barrier(async_op=True).get_future().wait(),
    "recv": lambda: lambda: dist.recv(torch.ones(4), 1),
    "send": lambda: lambda: dist.send(torch.ones(LARGE), 1),
    "future of a recv": lambda: lambda: dist.irecv(torch.ones(4), 1).get_future().wait(),
    "backward": lambda: ddp_loss().backward,
    "new_group": lambda: dist.new_group,
}


def press_ctrl_c_soon():
    threading.Timer(3 * MOMENT, os.kill, [os.getpid(), signal.SIGINT]).start()


def interrupt(call):
    press_ctrl_c_soon()
    with pytest.raises(KeyboardInterrupt):
        try:
            call()
        finally:
            time.sleep(0.01)  # A future raises the group's error, and Python's handler runs after that.


@near_and_far
@pytest.mark.parametrize("blocker", BLOCKERS)
def test_ctrl_c_interrupts(placement, blocker):
    def body(rank):
        call = BLOCKERS[blocker]()
        if rank == 0:
            interrupt(call)

    run_placed(body, placement, timeout=20)


@on_one_host_and_two
def test_an_interrupt_fails_the_group_on_all_ranks(placement):
    def body(rank):
        if rank == 0:
            interrupt(lambda: dist.all_reduce(torch.ones(4)))
        if rank == 2:
            await_marks("raised")
        message = error_of(dist.all_reduce, torch.ones(4))
        mark("raised")
        return message

    assert_expected_inline(
        common(run_placed(body, placement)),
        """myext: rank 0 was interrupted during all_reduce in group "default" (ranks 0-2)""",
    )


def sum_with_a_late_peer(placement, reduce):
    """Rank 0 runs `reduce(total)`, which rank 1 joins well after a Ctrl-C could have failed the group."""

    def body(rank):
        total = torch.ones(1)
        if rank == 0:
            reduce(total)
        else:
            await_marks("interrupted")
            time.sleep(1)
            dist.all_reduce(total)
        return total.item()

    return run_placed(body, placement)


@near_and_far
def test_a_handler_that_does_not_raise_lets_the_call_go_on(placement):
    def reduce(total):
        signal.signal(signal.SIGINT, lambda *_: mark("interrupted"))
        press_ctrl_c_soon()
        dist.all_reduce(total)

    assert sum_with_a_late_peer(placement, reduce) == [2, 2]


@near_and_far
def test_ctrl_c_that_is_caught_elsewhere_leaves_pending_work_alone(placement):
    def reduce(total):
        work = dist.all_reduce(total, async_op=True)
        interrupt(lambda: time.sleep(30))
        mark("interrupted")
        work.wait()

    assert sum_with_a_late_peer(placement, reduce) == [2, 2]


@pytest.mark.parametrize("placement", ["aaaaa", "aabbc"])
def test_blocked_ranks_use_under_5_percent_of_a_core(placement):
    calls = [
        dist.barrier,
        lambda: dist.barrier(async_op=True).get_future().wait(),
        lambda: dist.recv(torch.ones(4)),
        lambda: dist.irecv(torch.ones(4), 4).get_future().wait(),
    ]

    def body(rank):
        dist.barrier()
        if rank == 4:
            time.sleep(2)
            return dist.group.WORLD.abort()
        start, used = time.monotonic(), time.process_time()
        assert "rank 4 called abort" in error_of(calls[rank])
        return (time.process_time() - used) / (time.monotonic() - start)

    assert max(run_placed(body, placement)[:4]) < 0.05
