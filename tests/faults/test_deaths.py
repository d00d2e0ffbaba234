"""All that wait for a rank that is gone raise at once, and name it."""

import faulthandler
import os
import resource
import signal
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
    die,
    error_of,
    gather_pids,
    mark,
    on_one_host_and_two,
    stop,
    without_hosts,
)
from tests.ranks import RankExit, job_folder, run_placed

# Rank 2 is the one that goes. A host's lowest rank leads it.
ROLES = {"one host": "aaaa", "leader": "aabb", "follower": "abba", "alone": "aabc"}
in_every_role = pytest.mark.parametrize("placement", ROLES.values(), ids=ROLES)


def crash():
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    die(signal.SIGSEGV)


def exit_normally():
    raise RankExit


def all_reduce(count=4, **options):
    return dist.all_reduce(torch.ones(count), **options)


def survive(placement, call, end=die, prepare=lambda: None):
    """Rank 2 meets its `end` while the others `call(rank, prepared)`. Returns what those calls return."""

    def body(rank):
        prepared = prepare()
        mark(f"ready-{rank}")
        if rank != 2:
            return call(rank, prepared)
        await_marks(*(f"ready-{other}" for other in range(len(placement))))
        return end()

    return run_placed(body, placement, casualties=[2], timeout=20)


def collective_error(rank, prepared):
    return error_of(all_reduce)


@in_every_role
@pytest.mark.parametrize("end", [die, crash])
def test_a_rank_that_dies_is_named(placement, end):
    assert_expected_inline(
        common(survive(placement, collective_error, end)),
        """\
myext: rank 2 died, and is needed for collective 1 of group "default" (ranks 0-3)
  waiting in: all_reduce SUM float32[4]""",
    )


@in_every_role
def test_a_rank_that_exits_is_named(placement):
    assert_expected_inline(
        common(survive(placement, collective_error, exit_normally)),
        """\
myext: rank 2 exited, and is needed for collective 1 of group "default" (ranks 0-3)
  waiting in: all_reduce SUM float32[4]""",
    )


@in_every_role
def test_a_rank_that_destroys_the_group_is_named(placement):
    messages = survive(placement, collective_error, dist.destroy_process_group)
    assert_expected_inline(
        common(messages),
        """\
myext: rank 2 destroyed the group, and is needed for collective 1 of group "default" (ranks 0-3)
  waiting in: all_reduce SUM float32[4]""",
    )


@pytest.mark.between_hosts
def test_the_host_of_a_dead_rank_is_named():
    assert_expected_inline(
        survive("aab", collective_error)[0],
        """\
myext: rank 2 on host b died, and is needed for collective 1 of group "default" (ranks 0-2)
  waiting in: all_reduce SUM float32[4]""",
    )


@in_every_role
def test_a_death_is_reported_while_other_ranks_are_still_busy(placement):
    def call(rank, _):
        if rank != 0:
            return await_marks("raised")
        message = error_of(all_reduce)
        mark("raised")
        return message

    assert "rank 2 died" in common(survive(placement, call))


@in_every_role
def test_a_death_in_the_middle_of_large_transfers(placement):
    def forever():
        while True:
            all_reduce(4 * LARGE)

    def die_while_reducing():
        signal.setitimer(signal.ITIMER_REAL, MOMENT)
        forever()

    messages = survive(placement, lambda *_: error_of(forever), die_while_reducing)
    assert all(without_hosts(messages[rank]).startswith("myext: rank 2 died") for rank in (0, 1, 3)), messages


@in_every_role
def test_a_death_fails_the_subgroups_that_need_the_rank_and_no_others(placement):
    def call(rank, groups):
        message = error_of(all_reduce, group=groups[0]) if rank != 0 else None
        total = torch.ones(1)
        dist.all_reduce(total, group=groups[1])
        assert total == 3
        return message

    messages = survive(
        placement, call, prepare=lambda: [dist.new_group([1, 2, 3]), dist.new_group([0, 1, 3])]
    )
    assert_expected_inline(
        common(messages),
        """\
myext: rank 2 died, and is needed for collective 1 of group "1" (ranks 1-3)
  waiting in: all_reduce SUM float32[4]""",
    )


@in_every_role
def test_recv_from_a_dead_rank(placement):
    def call(rank, _):
        return error_of(dist.recv, torch.ones(4), 2) if rank == 0 else None

    assert_expected_inline(
        common(survive(placement, call)),
        """\
myext: rank 2 died, and is needed for recv in group "default" (ranks 0-3)
  waiting in: recv float32[4] from rank 2""",
    )


@on_one_host_and_two
def test_large_send_to_a_dead_rank(placement):
    def call(rank, _):
        return error_of(dist.send, torch.ones(LARGE), 2) if rank == 0 else None

    assert_expected_inline(
        common(survive(placement, call)),
        """\
myext: rank 2 died, and is needed for send in group "default" (ranks 0-2)
  waiting in: send float32[1048576] to rank 2""",
    )


@in_every_role
def test_any_source_recv_when_one_peer_has_died(placement):
    def call(rank, _):
        return error_of(dist.recv, torch.ones(4)) if rank == 0 else None

    assert_expected_inline(
        common(survive(placement, call)),
        """\
myext: rank 2 died, and is needed for recv in group "default" (ranks 0-3)
  waiting in: recv float32[4] from any rank""",
    )


@on_one_host_and_two
def test_any_source_recv_when_all_peers_have_left(placement):
    def call(rank, _):
        return error_of(dist.recv, torch.ones(4)) if rank == 0 else dist.destroy_process_group()

    assert_expected_inline(
        common(survive(placement, call, exit_normally)),
        """\
myext: rank 1 destroyed the group, and is needed for recv in group "default" (ranks 0-2)
  waiting in: recv float32[4] from any rank""",
    )


@on_one_host_and_two
def test_all_queued_work_raises(placement):
    def call(rank, _):
        works = [all_reduce(async_op=True) for _ in range(3)]
        mark(f"queued-{rank}")
        return common(error_of(work.wait) for work in reversed(works))

    def end():
        await_marks("queued-0", "queued-1")
        die()

    assert_expected_inline(
        common(survive(placement, call, end)),
        """\
myext: rank 2 died, and is needed for collective 1 of group "default" (ranks 0-2)
  waiting in: all_reduce SUM float32[4]""",
    )


@on_one_host_and_two
@pytest.mark.parametrize(
    "start",
    [lambda: all_reduce(async_op=True), lambda: dist.irecv(torch.ones(4), 2)],
    ids=["all_reduce", "recv"],
)
class TestWorkThatNobodyWaitsFor:
    def test_its_future_raises(self, placement, start):
        def call(rank, _):
            return error_of(start().get_future().wait) if rank == 0 else None

        assert "rank 2 died" in common(survive(placement, call))

    def test_polling_sees_it_end(self, placement, start):
        def call(rank, _):
            if rank == 0:
                work = start()
                while not work.is_completed():
                    time.sleep(0.01)
                return error_of(work.wait)

        assert "rank 2 died" in common(survive(placement, call))


@on_one_host_and_two
def test_ddp_backward_raises(placement):
    messages = survive(placement, lambda _, loss: error_of(loss.backward), prepare=ddp_loss)
    assert common(messages).startswith("myext: rank 2 died")


@in_every_role
def test_new_group_raises(placement):
    assert_expected_inline(
        common(survive(placement, lambda *_: error_of(dist.new_group))),
        """myext: could not set up group "1": rank 2 died or exited""",
    )


class StuckDataset(torch.utils.data.IterableDataset):
    """Keeps its worker from noticing that it is an orphan, until the job is over."""

    def __iter__(self):
        mark("worker")
        while job_folder().exists():
            time.sleep(0.05)
        os._exit(0)


@in_every_role
def test_orphaned_dataloader_workers_do_not_hide_a_death(placement):
    def die_with_a_worker():
        loader = torch.utils.data.DataLoader(StuckDataset(), num_workers=1, multiprocessing_context="fork")
        _batches = iter(loader)
        await_marks("worker")
        die()

    assert "rank 2 died" in common(survive(placement, collective_error, die_with_a_worker))


@in_every_role
@pytest.mark.parametrize("leave", [exit_normally, dist.destroy_process_group])
class TestARankThatHasFinished:
    def test_breaks_nobody_in_its_last_collective(self, placement, leave):
        def last_call(rank):
            tensor = torch.full((4 * LARGE,), rank)
            dist.broadcast(tensor, 2)
            return tensor.unique().tolist()

        def end():
            last_call(2)
            leave()

        assert survive(placement, lambda rank, _: last_call(rank), end) == [[2], [2], None, [2]]

    def test_leaves_its_message_and_lets_the_others_talk_on(self, placement, leave):
        def end():
            dist.send(torch.tensor([2]), 0)
            mark("sent")
            leave()

        def call(rank, _):
            await_marks("sent")
            time.sleep(MOMENT if rank == 0 else 4 * MOMENT)
            if rank != 0:
                return dist.send(torch.tensor([rank]), 0)
            rooms = [torch.tensor([0]) for _ in range(3)]
            return sorted((dist.recv(room), room.item()) for room in rooms)

        assert survive(placement, call, end)[0] == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("placement", ["aaa", "abc"])
def test_messages_of_a_dead_rank_that_were_never_taken_do_not_block_those_of_others(placement):
    def body(rank):
        pids = gather_pids()
        mark(rank)
        await_marks(0, 1, 2)
        if rank == 2:
            stop(pids[0])
            _works = [dist.isend(torch.ones(1), 0) for _ in range(3)]
            mark("sent")
            die()
        await_marks("sent")
        if rank == 1:
            time.sleep(3 * MOMENT)
            os.kill(pids[0], signal.SIGCONT)
        time.sleep(MOMENT)
        message = torch.tensor([rank])
        (dist.send if rank else dist.recv)(message, 1 - rank)
        return message.item()

    assert run_placed(body, placement, casualties=[2], timeout=20) == [1, 1, None]
