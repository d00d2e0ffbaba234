"""Thousands of messages at once."""

import torch
import torch.distributed as dist

from tests.jobs import on_every_rank
from tests.placements import PAIR, TWO_HOSTS, placed

COUNT = 3000
pytestmark = placed(PAIR, TWO_HOSTS)


@on_every_rank
def test_recvs_may_be_posted_before_or_after_their_sends_in_any_order(job):
    received, sent = torch.zeros(COUNT, 1), torch.arange(float(COUNT))[:, None]
    early, late = range(COUNT - 1, 0, -2), range(COUNT - 2, -1, -2)
    works = [dist.irecv(received[tag], job.previous if tag % 3 else None, tag=tag) for tag in early]
    dist.barrier()
    works += [dist.isend(sent[tag], job.next, tag=tag) for tag in range(COUNT)]
    dist.barrier()
    works += [dist.irecv(received[tag], job.previous if tag % 3 else None, tag=tag) for tag in late]
    for work in works:
        work.wait()
    assert torch.equal(received, sent)


@on_every_rank
def test_the_future_of_a_large_batch_holds_its_tensors_in_order(job):
    world, received = dist.group.WORLD, torch.zeros(COUNT, 1)
    world._start_coalescing(job.device)
    for row in received:
        dist.irecv(row, job.previous)
    future = world._end_coalescing(job.device).get_future()
    assert not future.done()
    dist.barrier()
    for work in [dist.isend(job.full(value, 1), job.next) for value in range(COUNT)]:
        work.wait()
    assert torch.cat(future.wait()).tolist() == list(range(COUNT))
