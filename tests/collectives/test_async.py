"""Handles, futures and threads."""

import gc
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from tests.collectives.forms import FORMS, Call, Case, all_gather_single
from tests.jobs import on_every_rank
from tests.placements import WITH_PEERS, placed
from tests.reference import assert_same

anywhere = placed(*WITH_PEERS)


def await_that(condition, what):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.002)


def await_file(path):
    """Lets one rank follow another without the backend."""
    await_that(path.exists, path.name)


@anywhere
@on_every_rank
def test_an_async_call_returns_before_the_peers_have_made_theirs(job, tmp_path):
    tensor = job.full(1)
    if job.rank != 0:
        await_file(tmp_path / "issued")
    work = dist.all_reduce(tensor, async_op=True)
    if job.rank == 0:
        future = work.get_future()
        assert not work.is_completed()
        # NCCL's future stands for a point in a stream.
        assert job.placement.route == "nccl" or not future.done()
        (tmp_path / "issued").touch()
    assert work.wait(timedelta(seconds=30))
    assert_same(tensor, job.full(job.size))


@anywhere
@on_every_rank
def test_work_completes_while_it_is_only_polled(job):
    tensor = job.full(1, 500_000)
    work = dist.all_reduce(tensor, async_op=True)
    await_that(work.is_completed, "completion")
    assert_same(tensor, job.full(job.size, 500_000))


@anywhere
@on_every_rank
def test_a_small_call_that_nobody_awaits_runs_whether_the_worker_dozes_or_sleeps(job):
    for pause in (0, 0.0003, 0.0006, 0.001, 0.02):
        for _ in range(20):
            dist.all_reduce(job.full(0), async_op=True).wait()
        time.sleep(pause)
        tensor = job.full(1)
        await_that(dist.all_reduce(tensor, async_op=True).is_completed, "completion")
        assert_same(tensor, job.full(job.size))


@anywhere
@on_every_rank
def test_many_calls_in_flight_may_be_awaited_in_any_order(job):
    calls = [Call(job, Case(form, seed=seed, async_op=True)).start() for seed, form in enumerate(FORMS)]
    for call in calls[:: -1 if job.rank % 2 else 1]:
        call.finish()


@anywhere
@on_every_rank
def test_calls_run_in_the_order_of_issue(job):
    tensor = job.full(1, 100_000)
    for turn in range(4):
        dist.all_reduce(tensor, async_op=True)
        dist.broadcast(tensor, turn % job.size, async_op=True)
    dist.all_reduce(tensor)
    assert_same(tensor, job.full(job.size**5, 100_000))


@anywhere
@on_every_rank
def test_a_call_that_needs_a_copy_sees_the_result_of_the_call_before(job):
    tensor = job.full(1, 8)
    time.sleep(0.05 * (job.rank != 0))  # So that the first call is still pending at the second.
    works = [dist.all_reduce(tensor, async_op=True), dist.all_reduce(tensor[::2], async_op=True)]
    for work in works:
        work.wait()
    assert tensor.tolist() == [job.size**2, job.size] * 4


@anywhere
@on_every_rank
def test_a_call_keeps_the_memory_that_its_tensor_had_at_issue(job, tmp_path):
    memory, replacement = job.full(1, 8), job.full(7, 16)
    tensor = memory.detach()
    if job.rank != 0:
        await_file(tmp_path / "replaced")
    works = [dist.all_reduce(job.full(0), async_op=True), dist.all_reduce(tensor, async_op=True)]
    tensor.data = replacement[:2]  # As sharding libraries do to parameters.
    (tmp_path / "replaced").touch()
    for work in works:
        work.wait()
    assert_same(replacement, job.full(7, 16))
    assert_same(memory, job.full(job.size, 8))


@anywhere
@pytest.mark.parametrize("kind", ["all_reduce", "broadcast", "message"])
@on_every_rank
def test_a_finished_call_keeps_no_tensor_alive(job, kind):
    tensor = job.full(1)
    storage = StorageWeakRef(tensor.untyped_storage())
    if kind == "all_reduce":
        dist.all_reduce(tensor, async_op=True).wait()
    elif kind == "broadcast":
        dist.broadcast(tensor, 0, async_op=True).wait()
    elif job.rank < 2:
        (dist.send, dist.recv)[job.rank](tensor, 1 - job.rank)
    del tensor
    await_that(storage.expired, "the tensor's release")


@anywhere
@on_every_rank
def test_futures_hold_the_output_tensors(job):
    tensor, whole = job.full(1), job.full(0, 4 * job.size)
    listed = [job.full(0) for _ in range(job.size)]
    ranks = torch.arange(float(job.size)).repeat_interleave(4)
    for work, expected in [
        (dist.all_reduce(tensor, async_op=True), job.full(job.size)),
        (all_gather_single(whole, job.full(job.rank), async_op=True), ranks),
        (dist.all_gather(listed, job.full(job.rank), async_op=True), ranks),
    ]:
        assert_same(torch.cat(work.get_future().wait()), expected)
        work.wait()
        assert_same(torch.cat(work.result()), expected)


@anywhere
@on_every_rank
def test_a_call_whose_handle_and_tensors_are_dropped_still_completes(job):
    tensors = [job.full(index, 100_000) for index in range(5)]
    for index, tensor in enumerate(tensors):
        dist.all_reduce(tensor if job.rank == 0 else job.full(index, 200_000)[::2], async_op=True)
    gc.collect(0)
    dist.barrier()
    for index, tensor in enumerate(tensors):
        assert_same(tensor, job.full(index * (job.size if job.rank == 0 else 1), 100_000))


@anywhere
@pytest.mark.parametrize("waiting_in", ["call", "wait", "future", "recv"])
@on_every_rank
def test_other_threads_run_while_one_waits(job, waiting_in, tmp_path):
    def release_peers():
        time.sleep(0.05)
        (tmp_path / "released").touch()

    tensor = job.full(1)
    threading.Thread(target=release_peers).start() if job.rank == 0 else await_file(tmp_path / "released")
    if waiting_in == "call":
        dist.all_reduce(tensor)
    elif waiting_in == "recv" and job.rank == 0:
        dist.recv(tensor, 1)
    elif waiting_in == "recv":
        tensor.fill_(job.size)
        if job.rank == 1:
            dist.send(tensor, 0)
    else:
        work = dist.all_reduce(tensor, async_op=True)
        (work if waiting_in == "wait" else work.get_future()).wait()
    assert_same(tensor, job.full(job.size))


@anywhere
@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "awaited"])
@on_every_rank
def test_a_callback_may_issue_a_collective(job, blocking):
    def again(future):
        (tensor,) = future.value()
        dist.all_reduce(tensor) if blocking else dist.all_reduce(tensor, async_op=True).get_future().wait()
        return tensor

    for turn in range(10):
        future = dist.all_reduce(job.full(turn), async_op=True).get_future()
        time.sleep(0.002 * ((turn + job.rank) % 2))  # So that the future is complete on some ranks.
        assert_same(
            future.then(again).then(lambda done: done.value() + 1).wait(), job.full(turn * job.size**2 + 1)
        )


@anywhere
@on_every_rank
def test_a_callback_that_raises_leaves_the_group_usable(job):
    future = dist.all_reduce(job.full(1), async_op=True).get_future().then(lambda _: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        future.wait()
    job.check_group()
