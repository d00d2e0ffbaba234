"""Collectives and waits inside futures' callbacks, which run on different threads on different ranks."""

import itertools
import random
import threading
import time

import pytest
import torch
import torch.distributed as dist

from tests.collectives.test_async import await_file
from tests.jobs import on_every_rank
from tests.placements import PAIR, TRIO, TWO_HOSTS, placed

pytestmark = placed(PAIR, TRIO, TWO_HOSTS)


def start(tensor, **options):
    return dist.all_reduce(tensor, async_op=True, **options).get_future()


def through_a_future_of_our_own(future):
    relay = torch.futures.Future()
    future.add_done_callback(lambda _: relay.set_result(None))
    return relay


SOURCES = {
    "itself": lambda future: future,
    "then": lambda future: future.then(lambda _: None),
    "collect_all": lambda future: torch.futures.collect_all([future]),
    "set_result": through_a_future_of_our_own,
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("attach", ["then", "add_done_callback"])
@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "async"])
@on_every_rank
def test_a_callback_attached_after_a_later_call_comes_after_it(job, source, attach, blocking, tmp_path):
    """The future is pending on rank 0 and complete on the others."""
    first, second, third, fourth = (job.full(10**power) for power in range(4))
    called = threading.Event()

    def callback(_):
        dist.all_reduce(third, async_op=not blocking)
        called.set()

    if job.rank != 0:
        await_file(tmp_path / "attached")
    future = SOURCES[source](start(first))
    start(second)
    if job.rank != 0:
        future.wait()
    getattr(future, attach)(callback)
    (tmp_path / "attached").touch()
    dist.all_reduce(fourth)
    assert called.wait(10)
    assert [each[0].item() for each in (first, second, third, fourth)] == [job.size * 10**n for n in range(4)]


def random_program(draw, labels, depth=0):
    kinds = draw.choices(
        ["async", "blocking", "then", "wait"], [4, 1, 4, 1], k=12 if depth == 0 else 3 - depth
    )
    return [
        (
            kind,
            next(labels),
            draw.randrange(1, 4),
            random_program(draw, labels, depth + 1) if kind == "then" else [],
        )
        for kind in kinds
    ]


@on_every_rank
def test_random_programs_pair_their_calls_rightly(job):
    def run(program, futures):
        futures = list(futures)
        for kind, label, back, callback in program:
            time.sleep(timing.choice([0, 0, 0, 0.001]))
            if kind == "then":
                futures.append(
                    futures[-back].then(lambda _, seen=tuple(futures), body=callback: run(body, seen))
                )
                callbacks.append(futures[-1])
            elif kind == "wait":
                futures[-back].wait()
            else:
                sums[label] = tensor = job.full(label)
                futures.append(start(tensor)) if kind == "async" else dist.all_reduce(tensor)

    timing = random.Random(job.rank)
    for seed in range(40):
        sums, callbacks = {}, []
        run(random_program(random.Random(seed), itertools.count(1)), [start(job.full(0))] * 3)
        dist.barrier()
        torch.futures.wait_all(callbacks)
        assert {label: tensor[0].item() for label, tensor in sums.items()} == {n: n * job.size for n in sums}


@on_every_rank
def test_a_callback_without_collectives_is_not_held_up_by_a_later_call(job, tmp_path):
    if job.rank != 0:
        await_file(tmp_path / "attached")
    first = start(job.full(1))
    if job.rank != 0:
        await_file(tmp_path / "called back")
    second = start(job.full(2))
    first.then(lambda _: (tmp_path / "called back").touch())
    (tmp_path / "attached").touch()
    assert second.wait()[0][0] == 2 * job.size


@on_every_rank
def test_ranks_may_make_one_call_from_different_code(job):
    for _ in range(20):
        tensor = job.full(1)
        future = start(job.full(0))
        if job.rank == 0:
            future = future.then(lambda _, tensor=tensor: dist.all_reduce(tensor))
        else:
            future = future.then(lambda _: None)
            dist.all_reduce(tensor)
        future.wait()
        assert tensor[0] == job.size


@pytest.mark.parametrize("link", ["collective", "message"])
@on_every_rank
def test_a_chain_of_callbacks_may_be_longer_than_the_stack(job, link):
    ended, count = torch.futures.Future(), job.full(0)

    def advance(left):
        if left == 0:
            return ended.set_result(None)
        count.add_(1)
        if link == "collective":
            future = start(count, op=dist.ReduceOp.MAX)
        else:
            dist.send(count, job.next)
            future = dist.irecv(count, job.previous).get_future()
        future.add_done_callback(lambda _: advance(left - 1))

    advance(1200)
    ended.wait()
    assert count[0] == 1200


@on_every_rank
def test_thousands_of_callbacks_may_hang_on_one_another(job, tmp_path):
    if job.rank != 0:
        await_file(tmp_path / "attached")
    future = start(job.full(0)).then(lambda _: 0)
    for _ in range(5000):
        future = future.then(lambda done: done.value() + 1)
    (tmp_path / "attached").touch()
    assert future.wait() == 5000


@pytest.mark.parametrize("through", ["work", "future"])
@on_every_rank
def test_a_recvs_callback_may_wait_for_another_recv(job, through):
    for _ in range(50):  # It takes two messages that arrive together.
        both = torch.zeros(2, 1)
        first, second = (dist.irecv(both[tag], job.previous, tag=tag) for tag in (0, 1))
        awaited = second if through == "work" else second.get_future()
        called = first.get_future().then(lambda _, awaited=awaited: awaited.wait())
        dist.barrier()
        for work in [dist.isend(job.full(tag + 5, 1), job.next, tag=tag) for tag in (0, 1)]:
            work.wait()
        called.wait()
        assert both.tolist() == [[5], [6]]


@on_every_rank
def test_other_futures_behave_as_before(job):
    source, seen = torch.futures.Future(), []
    source.add_done_callback(lambda future: seen.append(future is source))
    doubled = source.then(lambda future: 2 * future.value())
    source.set_result(21)
    assert seen == [True]
    assert doubled.done() and doubled.wait() == 42
    failing = torch.futures.Future()
    failing.set_exception(KeyError("lost"))
    with pytest.raises(KeyError, match="lost"):
        failing.wait()
    with pytest.raises(RuntimeError, match="error when running the callback: KeyError"):
        failing.then(lambda future: future.value()).wait()
    with pytest.raises(TypeError):
        source.then(None)
