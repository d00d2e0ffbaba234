"""NCCL compares nothing, so the hosts do while it runs."""

import contextlib
import os
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import torch_ext
from tests.collectives.test_async import await_that
from tests.gpu.lone_calls import connected_group
from tests.jobs import on_every_rank, run_fresh
from tests.placements import CUDA_NCCL, NCCL, placed
from tests.reference import assert_same

pytestmark = placed(NCCL, CUDA_NCCL)
LONG = timedelta(seconds=20)


def uneven_all_to_all(job, odd, **options):
    expected = [2 if odd and rank == 0 else 1 for rank in range(job.size)]
    return dist.all_to_all_single(job.full(0, sum(expected)), job.full(0, job.size), expected, **options)


# Each is given whether this is the odd rank.
MISTAKES = {
    r"float32\[5\] on GPU": lambda job, odd, **options: dist.all_reduce(job.full(0, 4 + odd), **options),
    "PRODUCT": lambda job, odd, **options: dist.all_reduce(
        job.full(0), dist.ReduceOp.PRODUCT if odd else dist.ReduceOp.SUM, **options
    ),
    "from rank 1": lambda job, odd, **options: dist.broadcast(job.full(0), int(odd), **options),
    r"expects \[2, 1": uneven_all_to_all,
    "barrier": lambda job, odd, **options: (
        dist.barrier(**options) if odd else dist.all_reduce(job.full(0), **options)
    ),
}


@pytest.mark.parametrize("words", MISTAKES)
@on_every_rank
def test_a_wait_that_holds_the_host_names_the_disagreement(job, words):
    with connected_group(job) as group:
        with pytest.raises(dist.DistBackendError, match=f"(?s)disagree.*{words}"):
            MISTAKES[words](job, job.rank == 1, group=group, async_op=True).wait(LONG)
        torch.accelerator.synchronize()


@on_every_rank
def test_a_later_call_raises_for_one_that_only_enqueued(job):
    with connected_group(job) as group, pytest.raises(dist.DistBackendError, match="disagree"):
        MISTAKES["PRODUCT"](job, job.rank == 1, group=group)
        await_that(lambda: torch_ext.group_info(group).error, "the comparison")
        job.check_group(group)


@on_every_rank
def test_the_comparison_does_not_hold_the_host_and_counts_as_no_call(job):
    with connected_group(job) as group:
        before, tensor = torch_ext.group_info(group).totals["all_reduce"].calls, job.full(1)
        for turn in (0, 1):
            if turn == min(job.rank, 1):
                dist.all_reduce(tensor, group=group)
            dist.barrier()
        dist.barrier(group)
        assert_same(tensor, job.full(job.size))
        assert torch_ext.group_info(group).totals["all_reduce"].calls == before + 1


@on_every_rank
def test_with_all_checks_a_call_raises_before_nccl_gets_it(job):
    with connected_group(job, MYEXT_CHECKS="all") as group:
        with pytest.raises(dist.DistBackendError, match="disagree"):
            dist.all_reduce(tensor := job.full(1, 4 + (job.rank == 1)), group=group)
        assert tensor.tolist() == [1] * len(tensor)


@pytest.mark.parametrize("batched", [False, True], ids=["alone", "in a batch"])
@pytest.mark.parametrize(("count", "dtype"), [(3, "float32"), (5, "float32"), (4, "int32")])
@on_every_rank
def test_a_recv_that_does_not_fit_raises(job, count, dtype, batched):
    def post(call, tensor, peer):
        message = dist.P2POp(call, tensor, peer, group)
        return dist.batch_isend_irecv([message])[0] if batched else call(tensor, peer, group)

    with connected_group(job) as group:
        if job.rank == 1:
            with contextlib.suppress(dist.DistBackendError):  # Rank 0 may be that quick.
                post(dist.isend, job.full(1), 0)
        elif job.rank == 0:
            words = rf"(?s)does not fit what rank 1 sent with tag 0.*float32\[4\] on GPU.*{dtype}\[{count}\]"
            with pytest.raises(dist.DistBackendError, match=words):
                post(dist.irecv, job.full(0, count).to(getattr(torch, dtype)), 1).wait(LONG)
        torch.accelerator.synchronize()


@on_every_rank
def test_a_message_that_is_batched_on_one_end_only_never_hangs(job):
    """It arrives where it would on torch's NCCL: with torch 2.16, or if the group is bound to a device."""
    with connected_group(job) as group:
        try:
            if job.rank == 1:
                dist.send(job.full(7), 0, group)
            elif job.rank == 0:
                (work,) = dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor := job.full(0), 1, group)])
                work.wait(LONG)
                assert_same(tensor, job.full(7))
        except dist.DistBackendError as error:
            assert "from rank 1 to rank 0" in str(error) and "on one end only" in str(error)
        torch.accelerator.synchronize()


def test_a_disagreement_in_the_last_call_is_printed(placement, tmp_path):
    def body(job):
        job.init(device_id=job.device)
        with open(log := tmp_path / str(job.rank), "w") as file:
            os.dup2(file.fileno(), 2)
        with contextlib.suppress(dist.DistBackendError):
            MISTAKES["PRODUCT"](job, job.rank == 1)
        dist.destroy_process_group()
        assert re.search("(?s)disagree.*are undefined", log.read_text())

    run_fresh(placement, body)
