"""A failed group repeats its first cause and can be replaced; abort, destroy and fork are always safe."""
# ruff: noqa: E501 - pinned output cannot be wrapped

import os
import signal
import threading
import time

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
    die,
    error_of,
    fresh_store,
    mark,
    near_and_far,
    on_one_host_and_two,
)
from tests.ranks import run_placed


def count_ranks():
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item()


@on_one_host_and_two
def test_every_later_call_repeats_the_first_cause(placement):
    def body(rank):
        healthy = backend_of().get_error().name
        first = error_of(dist.all_reduce, torch.ones(rank))
        if rank == 0:  # Alone, so none of these can be waiting for a peer.
            assert error_of(dist.barrier) == first
            assert error_of(lambda: dist.broadcast(torch.ones(1), 0, async_op=True).wait()) == first
            assert error_of(dist.send, torch.ones(1), 2) == first
            assert error_of(dist.recv, torch.ones(1)) == first
        assert torch_ext.group_info().error == first
        return healthy, backend_of().get_error().name

    assert set(run_placed(body, placement)) == {("SUCCESS", "COMM_ERROR")}


@on_one_host_and_two
def test_the_same_processes_init_again_on_the_same_store(placement):
    def body(rank):
        store = fresh_store("job")
        totals = []
        for _ in range(3):
            dist.init_process_group("myext", store=store, rank=rank, world_size=3)
            totals.append(count_ranks())
            dist.barrier()
            assert "disagree" in error_of(dist.all_reduce, torch.ones(rank))
            dist.destroy_process_group()
        return totals

    assert run_placed(body, placement, backend=None) == [[3, 3, 3]] * 3


@pytest.mark.parametrize("placement", ["aaa", "abb"])
def test_the_survivors_of_a_death_init_again(placement):
    def body(rank):
        if rank == 2:
            await_marks(0, 1)
            die()
        mark(rank)
        assert "rank 2" in error_of(dist.barrier)
        kind = backend_of().get_error().name
        dist.destroy_process_group()
        dist.init_process_group("myext", store=fresh_store("survivors"), rank=rank, world_size=2)
        return kind, count_ranks()

    assert run_placed(body, placement, casualties=[2]) == [("REMOTE_ERROR", 2), ("REMOTE_ERROR", 2), None]


@on_one_host_and_two
def test_abort_from_another_thread_releases_all_ranks(placement):
    def body(rank):
        if rank == 0:
            await_marks(1, 2)
            threading.Timer(MOMENT, dist.group.WORLD.abort).start()
        mark(rank)
        return error_of(dist.recv, torch.ones(1), 0) if rank == 2 else error_of(dist.barrier)

    assert_expected_inline(
        common(run_placed(body, placement)), """myext: rank 0 called abort in group "default" (ranks 0-2)"""
    )


@pytest.mark.between_hosts
def test_ranks_that_hang_up_after_a_failure_are_not_taken_for_dead():
    def exchange_forever(group):
        sent, received = torch.ones(4 * LARGE), torch.empty(4 * LARGE)
        while True:
            dist.all_to_all_single(received, sent, group=group)

    def body(rank):
        messages = []
        for turn in range(10):
            group = dist.new_group()
            dist.barrier()
            if rank == 3:
                threading.Timer(0.02 + turn / 200, group.abort).start()
            messages.append(error_of(exchange_forever, group))
        return messages

    for messages in zip(*run_placed(body, "abbb"), strict=True):
        assert common(messages).startswith("myext: rank 3 called abort")


@near_and_far
class TestDestroy:
    def test_lets_pending_work_finish(self, placement):
        def body(rank):
            time.sleep(rank * MOMENT)
            total, message = torch.ones(LARGE), torch.full((LARGE,), rank)
            if rank == 0:
                dist.all_reduce(total, async_op=True)
                dist.isend(message, 1)
                dist.destroy_process_group()
            else:
                dist.all_reduce(total)
                dist.recv(message, 0)
            return total.unique().tolist(), message.unique().tolist()

        assert run_placed(body, placement) == [([2], [0])] * 2

    def test_ends_work_that_no_peer_joins(self, placement):
        def body(rank):
            if rank == 1:
                await_marks("destroyed")
                return error_of(dist.barrier)
            works = [
                dist.barrier(async_op=True),
                dist.barrier(async_op=True),
                dist.isend(torch.ones(LARGE), 1),
            ]
            dist.destroy_process_group()
            mark("destroyed")
            return common(error_of(work.wait) for work in works)

        assert_expected_inline(
            common(run_placed(body, placement)),
            """myext: rank 0 ended with operations pending that its peers had not joined in group "default" (ranks 0-1)""",
        )

    def test_ends_a_pending_recv_and_refuses_later_calls(self, placement):
        def body(rank):
            group, work = dist.group.WORLD, dist.irecv(torch.ones(1), 1 - rank)
            dist.barrier()
            if rank == 0:
                dist.destroy_process_group()
                return f"{error_of(work.wait)}\n{error_of(group.barrier)}"

        assert_expected_inline(
            run_placed(body, placement)[0],
            """\
myext: rank 0 ended with a recv pending in group "default" (ranks 0-1)
myext: the process group has been destroyed""",
        )

    def test_from_a_signal_handler_releases_the_blocked_call(self, placement):
        def body(rank):
            if rank == 1:
                await_marks("destroyed")
            else:
                signal.signal(signal.SIGALRM, lambda *_: dist.destroy_process_group())
                signal.setitimer(signal.ITIMER_REAL, 3 * MOMENT)
            message = error_of(dist.barrier)
            mark("destroyed")
            return message

        assert common(run_placed(body, placement)).startswith("myext: rank 0 ")

    def test_from_a_callback_of_the_groups_own_work(self, placement):
        def body(rank):
            destroyed = threading.Event()
            if rank == 1:
                await_marks("attached")
            future = dist.barrier(async_op=True).get_future()
            future.then(lambda _: (dist.destroy_process_group(), destroyed.set()))
            mark("attached")
            return destroyed.wait(20)

        assert run_placed(body, placement) == [True, True]


@near_and_far
def test_a_forked_child_is_refused_and_harms_nobody(placement):
    def body(rank):
        if rank == 1:
            await_marks("reaped")
            dist.barrier()
            return None, count_ranks()
        work = dist.barrier(async_op=True)
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                calls = [dist.barrier, work.wait, lambda: dist.recv(torch.ones(1), 1), torch_ext.group_info]
                message = common(map(error_of, calls))
                dist.destroy_process_group()
                os.write(writer, message.encode())
            finally:
                os._exit(0)
        os.close(writer)
        assert os.waitpid(child, 0)[1] == 0
        mark("reaped")
        return os.read(reader, 1000).decode(), count_ranks()

    messages, totals = zip(*run_placed(body, placement), strict=True)
    assert totals == (2, 2)
    assert_expected_inline(
        messages[0],
        """myext: a process group cannot be used from a forked child, such as a DataLoader worker. Communicate in the process that made the group.""",
    )
