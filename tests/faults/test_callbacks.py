"""Callbacks whose collectives have no fixed place, and groups that end with work pending."""
# ruff: noqa: E501 - pinned output cannot be wrapped

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

from tests.faults.jobs import await_marks, common, error_of, fresh_store, mark, near_and_far
from tests.ranks import run_placed


@near_and_far
@pytest.mark.parametrize("source", ["message", "group"])
def test_a_callback_that_races_with_other_calls_is_an_error_and_not_a_wrong_sum(placement, source):
    """The future is complete on rank 1 and pending on rank 0, so their two calls come in opposite orders."""

    def body(rank):
        other, small, large = dist.new_group(), torch.ones(4), torch.full((4,), 1000.0)
        if rank == 0:
            work = dist.irecv(torch.ones(1), 1) if source == "message" else dist.barrier(other, async_op=True)
            future = work.get_future()
        else:
            future = torch.futures.Future()
            future.set_result(None)
        future.then(lambda _: dist.all_reduce(large))
        message = error_of(dist.all_reduce, small)
        assert (small[0], large[0]) == (1, 1000)
        other.abort()
        return re.sub(r"line \d+", "line N", message)

    assert_expected_inline(
        common(run_placed(body, placement)),
        """\
myext: the ranks disagree on collective 1 of group "default" (ranks 0-1)
  rank 0: all_reduce SUM float32[4]
  rank 1: all_reduce SUM float32[4], in the callback at line N
A callback on the future of a message or of another group has no fixed place among this group's collectives. Give its calls a group of their own, or wait for it before the next call.""",
    )


def complete_future():
    future = torch.futures.Future()
    future.set_result(None)
    return future


def sum_later(future, tensor, group, nested=False):
    """Callbacks of one code, on a future that no group orders."""
    if nested:
        return future.then(lambda _: sum_later(complete_future(), tensor, group).wait())
    return future.then(lambda _: tensor is None or dist.all_reduce(tensor, group=group))


def sum_two_later(order, groups, nested=False):
    """Returns the sums, and the first error."""
    tensors = [torch.full((4,), 10.0**index) for index in range(2)]
    futures = [torch.futures.Future() for _ in tensors]
    ends = [sum_later(*each, nested) for each in zip(futures, tensors, groups, strict=True)]
    error = None
    for index in order:
        futures[index].set_result(None)
        try:
            ends[index].wait()
        except RuntimeError as raised:
            error = error or str(raised)
    return [tensor[0].item() for tensor in tensors], error


@near_and_far
def test_callbacks_of_the_same_code_are_told_apart(placement):
    def body(rank):
        swapped = (rank, 1 - rank)
        for nested in (False, True):
            group = dist.new_group()
            assert sum_two_later((1, 0), [group, group], nested) == ([2, 20], None)
            sums, error = sum_two_later(swapped, [group, group], nested)
            assert sums == [1, 10]
            assert "ahead of one that was attached earlier" in error and "has no fixed place" in error

        # Now rank 0 has attached the code once more than rank 1, which is harmless while the order holds.
        if rank == 0:
            sum_later(complete_future(), None, None)
        group = dist.new_group()
        assert sum_two_later((0, 1), [group, group]) == ([2, 20], None)
        assert "after one that was attached later" in sum_two_later(swapped, [group, group])[1]

    run_placed(body, placement)


def test_callbacks_of_the_same_code_may_run_in_any_order_on_a_group_each():
    def body(rank):
        def start_later(future, tensor, group):
            future.then(lambda _: works.append(dist.all_reduce(tensor, group=group, async_op=True)))

        if rank == 0:  # A new default group forgets that the ranks' pasts differ.
            start_later(torch.futures.Future(), None, None)
        dist.destroy_process_group()
        dist.init_process_group("myext", store=fresh_store("again"), rank=rank, world_size=2)
        groups, works = [dist.new_group(), dist.new_group()], []
        tensors = [torch.full((4,), 10.0**index) for index in range(2)]
        futures = [torch.futures.Future() for _ in tensors]
        for each in zip(futures, tensors, groups, strict=True):
            start_later(*each)
        for index in (rank, 1 - rank):
            futures[index].set_result(None)
        assert all(work.wait() for work in works)
        return [tensor[0].item() for tensor in tensors]

    assert run_placed(body, "aa") == [[2, 20]] * 2


@near_and_far
def test_a_callback_on_a_message_may_call_a_collective_if_nothing_races(placement):
    def body(rank):
        tensors = [torch.full((4,), 10.0**power) for power in range(2)]
        called = dist.irecv(torch.ones(1), 1 - rank).get_future().then(lambda _: dist.all_reduce(tensors[1]))
        dist.all_reduce(tensors[0])
        dist.send(torch.ones(1), 1 - rank)
        called.wait()
        return [tensor[0].item() for tensor in tensors]

    assert run_placed(body, placement) == [[2, 20]] * 2


@near_and_far
def test_destroy_gives_all_stuck_groups_one_grace_period(placement):
    """At two seconds each, they would outlast the job's deadline."""

    def body(rank):
        groups = [dist.new_group() for _ in range(12)]
        if rank == 1:
            return await_marks("destroyed")
        works = [dist.barrier(group, async_op=True) for group in groups]
        dist.destroy_process_group()
        mark("destroyed")
        return ["ended with operations pending" in error_of(work.wait) for work in works]

    assert run_placed(body, placement, timeout=22)[0] == [True] * 12


@near_and_far
@pytest.mark.parametrize("waiters", [0, 1, 2], ids=["on the helper", "on the waiter", "beside a waiter"])
def test_destroy_in_a_recvs_callback_does_not_take_itself_for_stuck_work(placement, waiters):
    def body(rank):
        if rank == 1:
            await_marks("attached")
            dist.send(torch.ones(1), 0)
            await_marks("destroyed")
            return error_of(dist.barrier)
        destroyed = threading.Event()
        work = dist.irecv(torch.ones(1), 1)
        work.get_future().then(lambda _: (dist.destroy_process_group(), destroyed.set()))
        with ThreadPoolExecutor(2) as pool:
            waits = [pool.submit(work.wait) for _ in range(waiters)]
            time.sleep(0.1)  # For them to enter their waits.
            mark("attached")
            assert all(wait.result() for wait in waits)
        assert destroyed.wait(20)
        mark("destroyed")

    assert "rank 0 destroyed the group" in common(run_placed(body, placement))
