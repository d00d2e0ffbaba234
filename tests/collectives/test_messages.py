"""send and recv. Messages with tag 0 may go through NCCL, so they are batched or pair up in order."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests import reference
from tests.collectives.layouts import LAYOUTS, Guarded
from tests.jobs import on_every_rank
from tests.placements import WITH_PEERS, placed
from tests.reference import assert_same, sample

pytestmark = placed(*WITH_PEERS)
TAG = 7
# In bytes: nothing, around a cell, around a ring, and many laps.
SIZES = (0, 1, 2**15 - 1, 2**15, 2**15 + 1, 2**18, 2**18 + 1, 5 * 2**20 + 3)
any_tag = pytest.mark.parametrize("tag", [0, TAG])


def payload(job, count, key):
    return sample((count,), torch.uint8, key).to(job.device, copy=True)


def room(job, count):
    return torch.zeros(count, dtype=torch.uint8, device=job.device)


def wait_for(works):
    for work in works:
        work.wait()


def pass_along(job, sent, received, tag):
    """Each rank sends to the next, with blocking calls that pair up one after another."""
    if job.rank == 0:
        dist.send(sent, job.next, tag=tag)
    assert dist.recv(received, job.previous, tag=tag) == job.previous
    if job.rank != 0:
        dist.send(sent, job.next, tag=tag)


@any_tag
@on_every_rank
def test_messages_of_any_size_arrive(job, tag):
    for count in SIZES:
        received = Guarded(torch.zeros(count, dtype=torch.uint8), "contiguous", job.device)
        pass_along(job, payload(job, count, job.rank), received.tensor, tag)
        received.check(payload(job, count, job.previous))


@any_tag
@on_every_rank
def test_messages_of_any_dtype_and_layout_arrive(job, tag):
    for turn, dtype in enumerate(reference.DTYPES):
        own, expected, junk = (sample((2, 3, 4), dtype, key) for key in (job.rank, job.previous, -1))
        sent = Guarded(own, LAYOUTS[turn % 5], job.device)
        received = Guarded(junk, LAYOUTS[turn // 5], job.device)
        pass_along(job, sent.tensor, received.tensor, tag)
        sent.check(own)
        received.check(expected)


@on_every_rank
def test_tags_may_be_received_out_of_order(job):
    tags = dict(zip((1, 2, 3, 2**31 - 1, 5, 6, 7, 8), SIZES, strict=True))
    works = [
        dist.isend(payload(job, count, job.rank + tag), job.next, tag=tag) for tag, count in tags.items()
    ]
    for tag, count in reversed(tags.items()):
        received = room(job, count)
        dist.recv(received, job.previous, tag=tag)
        assert_same(received, payload(job, count, job.previous + tag))
    wait_for(works)


@on_every_rank
def test_many_messages_with_one_tag_keep_their_order(job):
    counts = [40_000 if turn % 10 == 3 else 16 for turn in range(200)]
    works = [dist.isend(payload(job, count, turn), job.next, tag=TAG) for turn, count in enumerate(counts)]
    received = [room(job, count) for count in counts]
    works += [dist.irecv(tensor, job.previous, tag=TAG) for tensor in received]
    wait_for(reversed(works))
    for turn, tensor in enumerate(received):
        assert_same(tensor, payload(job, len(tensor), turn))


@pytest.mark.parametrize("count", [16, 100_000])
@on_every_rank
def test_a_recv_from_any_source_names_the_sender(job, count):
    if job.rank != 1:
        for _ in range(2):
            dist.send(payload(job, count, job.rank), 1, tag=TAG)
        return
    sources = []
    for turn in range(2 * (job.size - 1)):
        received = room(job, count)
        if turn % 2:
            sources.append(dist.recv(received, tag=TAG))
        else:
            work = dist.irecv(received, tag=TAG)
            work.wait()
            sources.append(work._source_rank())
        assert_same(received, payload(job, count, sources[-1]))
    assert sorted(sources) == sorted([rank for rank in range(job.size) if rank != 1] * 2)


@on_every_rank
def test_a_rank_may_send_to_itself(job):
    world = dist.group.WORLD
    for count in SIZES:
        received = room(job, count)
        wait_for([world.send([payload(job, count, 1)], job.rank, TAG), world.recv([received], job.rank, TAG)])
        assert_same(received, payload(job, count, 1))


@on_every_rank
def test_crossed_sends_complete_with_a_collective_between(job):
    count = SIZES[-1]
    sending = dist.isend(payload(job, count, job.rank), job.next, tag=TAG)
    job.check_group()
    received = room(job, count)
    dist.recv(received, job.previous, tag=TAG)
    sending.wait()
    assert_same(received, payload(job, count, job.previous))


@on_every_rank
def test_messages_move_while_nobody_waits(job):
    count = 300_000
    dist.isend(payload(job, count, job.rank), job.next, tag=TAG)
    polled = dist.irecv(received := room(job, count), job.previous, tag=TAG)
    while not polled.is_completed():
        time.sleep(0.001)
    assert_same(received, payload(job, count, job.previous))
    future = dist.irecv(room(job, count), job.previous, tag=TAG).get_future()
    dist.isend(payload(job, count, 9), job.next, tag=TAG)
    assert_same(future.wait()[0], payload(job, count, 9))
    dist.barrier()


@on_every_rank
def test_a_callback_may_send_and_wait(job):
    def forward(future):
        dist.send(future.value()[0] + 1, job.next, tag=2)

    forwarded = dist.irecv(job.full(0, 50_000), job.previous, tag=1).get_future().then(forward)
    receiving = dist.irecv(received := job.full(0, 50_000), job.previous, tag=2)
    dist.send(job.full(job.rank, 50_000), job.next, tag=1)
    wait_for([forwarded, receiving])
    assert_same(received, job.full((job.rank - 2) % job.size + 1, 50_000))


@any_tag
@on_every_rank
def test_a_batch_exchanges_with_every_peer(job, tag):
    peers = [rank for rank in range(job.size) if rank != job.rank]
    for count in (3, 400_000):
        received = {peer: room(job, 2 * count)[::2] for peer in peers}
        batch = [
            dist.P2POp(dist.isend, payload(job, count, 9 * job.rank + peer), peer, tag=tag) for peer in peers
        ]
        batch += [dist.P2POp(dist.irecv, received[peer], peer, tag=tag) for peer in peers]
        wait_for(dist.batch_isend_irecv(batch))
        for peer in peers:
            assert_same(received[peer], payload(job, count, 9 * peer + job.rank))


@on_every_rank
def test_several_threads_exchange_at_once(job):
    def exchange(tag):
        for count in SIZES[:-1]:
            received = room(job, count)
            pass_along(job, payload(job, count, job.rank + tag), received, tag)
            assert_same(received, payload(job, count, job.previous + tag))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(exchange, range(1, 5)))
