"""`torch_ext.group_info` shows what a group has been doing."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import torch_ext
from tests.faults.jobs import await_marks, common, error_of, mark, near_and_far
from tests.ranks import run_placed
from torch_ext._backend.inspection import Total


@near_and_far
def test_operations_and_totals_are_kept_for_each_group(placement):
    def body(rank):
        dist.barrier(dist.new_group())
        dist.all_reduce(torch.ones(4))
        dist.all_reduce(torch.ones(8, dtype=torch.half), dist.ReduceOp.MAX, async_op=True).wait()
        (dist.recv if rank else dist.send)(torch.ones(3), 1 - rank)
        dist.all_gather([torch.ones(5), torch.ones(5)], torch.ones(5))
        error_of(dist.broadcast, torch.ones(2), rank)
        return torch_ext.group_info()

    info = run_placed(body, placement)[0]
    assert_expected_inline(
        "\n".join(
            f"{op.sequence} {op.kind}: {op.description}, {op.bytes} B, {op.state}" for op in info.recent
        ),
        """\
1 all_reduce: all_reduce SUM float32[4], 16 B, done
2 all_reduce: all_reduce MAX float16[8], 16 B, done
None send: send float32[3] to rank 1, 12 B, done
3 all_gather: all_gather float32[5], 40 B, done
4 broadcast: broadcast float32[2] from rank 0, 8 B, failed""",
    )
    assert info.totals == {
        "all_reduce": Total(2, 32),
        "send": Total(1, 12),
        "all_gather": Total(1, 40),
        "broadcast": Total(1, 8),
    }
    assert "disagree on collective 4" in info.error


def test_the_record_is_bounded_and_the_totals_are_not():
    def body(rank):
        for _ in range(300):
            dist.all_reduce(torch.ones(1))
        return torch_ext.group_info()

    info = run_placed(body, "aa")[0]
    assert [op.sequence for op in info.recent] == list(range(173, 301))
    assert info.totals == {"all_reduce": Total(300, 1200)}
    assert info.error is None


@near_and_far
def test_another_thread_sees_the_call_that_is_blocked(placement):
    def body(rank):
        seen = []

        def look():
            while not seen:
                seen.extend(torch_ext.group_info().recent)
                time.sleep(0.01)
            mark("seen")

        threading.Thread(target=look).start() if rank == 0 else await_marks("seen")
        dist.barrier()
        return [(op.kind, op.state) for op in seen]

    assert run_placed(body, placement)[0] == [("barrier", "pending")]


@pytest.mark.parametrize("placement", ["aaaa", "aaab", "abcb"])
def test_waits_are_charged_to_the_rank_that_came_last(placement):
    def body(rank):
        group = dist.new_group([0, 2, 3])
        if rank == 1:
            return None
        # Each comes once the one before it is in the call, so rank 0 is kept waiting by both.
        if rank:
            await_marks(f"in-{0 if rank == 2 else 2}")
            time.sleep(0.3)
        start = time.monotonic()
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        while not torch_ext.group_info(group).recent:
            time.sleep(0.001)
        mark(f"in-{rank}")
        work.wait()
        return torch_ext.group_info(group).waited_for, time.monotonic() - start

    first, _, second, last = run_placed(body, placement)
    for (waited_for, seconds), least in ((first, 0.4), (second, 0.2)):
        assert waited_for == {0: 0, 2: 0, 3: waited_for[3]}
        assert least < waited_for[3] <= seconds
    assert last[0] == {0: 0, 2: 0, 3: 0}


@near_and_far
def test_a_wait_for_a_message_is_charged_to_its_peer(placement):
    def body(rank):
        if rank == 1:
            await_marks("receiving")
            time.sleep(0.3)
            dist.send(torch.ones(1), 0)
        else:
            mark("receiving")
            dist.recv(torch.ones(1))
        return torch_ext.group_info().waited_for

    receiver, sender = run_placed(body, placement)
    assert receiver[1] > 0.1 and receiver[0] == 0
    assert sender == {0: 0, 1: 0}


def test_other_groups_are_refused():
    def body(rank):
        gloo, without_rank_1 = dist.new_group(backend="gloo"), dist.new_group([0])
        with pytest.raises(ValueError) as caught:
            torch_ext.group_info(without_rank_1 if rank else gloo)
        return str(caught.value)

    assert_expected_inline(
        common(run_placed(body, "aa")),
        """group_info needs a group that this rank is in, made with backend="myext" or under MYEXT_REPLACE""",
    )
