"""What holds between hosts, though gloo by itself would break it."""

import hashlib
import random
import resource
import time

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

from tests.faults.jobs import LARGE, await_marks, common, error_of, mark
from tests.ranks import run_placed

pytestmark = pytest.mark.between_hosts
UNCHECKED = {"MYEXT_CHECKS": "host"}


@pytest.mark.parametrize("placement", ["aabb", "abaa", "abca"])
def test_half_precision_average_does_not_overflow(placement):
    values = [60000, 62048, 64000, 65504]

    def body(rank):
        results = []
        for count in [4, LARGE]:
            tensor = torch.full((count,), values[rank], dtype=torch.half)
            piece = torch.empty(count // 4, dtype=torch.half)
            dist.reduce_scatter(piece, list(tensor.chunk(4)), dist.ReduceOp.AVG)
            dist.all_reduce(tensor, dist.ReduceOp.AVG)
            results += [piece.unique().item(), tensor.unique().item()]
        return results

    for results in run_placed(body, placement):
        # Two roundings, each of at most half the spacing of 32.
        assert results == pytest.approx([sum(values) / 4] * 4, abs=32)


@pytest.mark.parametrize("placement", ["aabb", "abcab"])
def test_sums_are_bit_identical_on_all_ranks_and_in_every_run(placement):
    def body(rank):
        generator = torch.Generator().manual_seed(rank)
        digest = hashlib.sha256()
        for dtype in [torch.float32, torch.bfloat16]:
            for count in [1001, LARGE + 1]:
                tensor = (torch.randn(count, generator=generator) * 3**rank).to(dtype)
                time.sleep(random.SystemRandom().random() / 50)  # Varies the order of arrival.
                dist.all_reduce(tensor)
                digest.update(bytes(tensor.view(torch.uint8).numpy()))
        return digest.hexdigest()

    assert len({*run_placed(body, placement), *run_placed(body, placement, env=UNCHECKED)}) == 1


def test_without_network_checks_a_host_need_not_wait_for_a_verdict():
    """An empty broadcast has nothing to send, so only the comparison would wait for the other host."""

    def body(rank):
        if rank == 2:
            await_marks(0, 1)
        dist.broadcast(torch.ones(0), 0)
        mark(rank)
        total = torch.ones(1)
        dist.all_reduce(total)
        return total.item()

    assert run_placed(body, "aab", env=UNCHECKED) == [3, 3, 3]


def test_without_network_checks_a_tensor_does_not_pile_up_at_a_late_receiver():
    def body(rank):
        tensor = torch.full((32 << 20,), float(rank))
        dist.all_reduce(torch.ones(1))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        time.sleep(rank)
        dist.broadcast(tensor, 0)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, tensor.max().item()

    grown_kib, value = run_placed(body, "ab", env=UNCHECKED)[1]
    assert grown_kib < 16 << 10 and value == 0


def test_without_network_checks_a_barrier_still_waits():
    def body(rank):
        time.sleep(0.3 if rank == 3 else 0)
        arrived = time.monotonic()
        dist.barrier()
        return arrived, time.monotonic()

    arrivals, departures = zip(*run_placed(body, "aabb", env=UNCHECKED), strict=True)
    assert max(arrivals) <= min(departures)


def test_without_network_checks_the_ranks_of_a_host_are_still_compared():
    def body(rank):
        return error_of(dist.all_reduce, torch.ones(5 if rank == 1 else 4))

    assert_expected_inline(
        common(run_placed(body, "aabb", env=UNCHECKED)),
        """\
myext: the ranks disagree on collective 1 of group "default" (ranks 0-3)
  rank 0: all_reduce SUM float32[4]
  rank 1: all_reduce SUM float32[5]""",
    )


def test_without_network_checks_uneven_all_to_all_works():
    def body(rank):
        received = torch.empty(3 * (rank + 1))
        dist.all_to_all_single(received, torch.full((6,), float(rank)), [rank + 1] * 3, [1, 2, 3])
        return received.tolist()

    expected = [torch.arange(3).repeat_interleave(rank + 1).tolist() for rank in range(3)]
    assert run_placed(body, "aab", env=UNCHECKED) == expected
