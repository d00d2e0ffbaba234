"""The device buffer of ranks that share a GPU."""

import logging
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import torch_ext
from tests.collectives.forms import PRIMITIVES, Case, check
from tests.gpu.lateness import COUNT, on_late_streams, written_late
from tests.jobs import new_group, on_every_rank, run_fresh
from tests.placements import CUDA_SHARED, SHARED, SHARED_PAIR, placed
from tests.reference import assert_same
from tests.stand_in.device_api import LEFTOVER
from torch_ext._backend import creator
from torch_ext._backend.lookup import find_backend

MIB = 2**20


def device_bytes(group):
    return find_backend(group)._device_bytes()


def failing(method, when):
    """Has the device's allocate_shared or open_shared fail in the calls that `when` picks."""
    real = getattr(creator.DeviceApi, method)

    def call(api, device, argument):
        if when(argument):
            raise RuntimeError("out of luck\nand more lines")
        return real(api, device, argument)

    return mock.patch.object(creator.DeviceApi, method, call)


@placed(SHARED_PAIR, CUDA_SHARED)
@on_every_rank
def test_the_buffer_grows_on_need_up_to_its_bound_and_larger_tensors_go_in_chunks(job):
    with new_group() as group:
        sizes = [device_bytes(group)]
        for count in (1, 4 * MIB, 1, 130 * MIB + 3):
            pattern = torch.arange(251, dtype=torch.uint8, device=job.device).repeat(count // 251 + 1)[:count]
            tensor = pattern + job.rank
            dist.all_reduce(tensor, group=group)
            assert torch.equal(tensor, pattern.mul_(2).add_(1))
            sizes.append(device_bytes(group))
        assert 0 == sizes[0] < sizes[1] < sizes[2] == sizes[3] < sizes[4] <= 256 * MIB


@placed(SHARED, CUDA_SHARED)
@on_every_rank
def test_a_device_that_is_short_of_memory_gets_smaller_chunks(job):
    with new_group() as group:
        job.check_group(group)
        smallest = device_bytes(group)
        with failing("allocate_shared", lambda size: size > 3 * MIB):
            check(job, *(Case(form, (400_001,)) for form in PRIMITIVES), group=group)
        assert smallest <= device_bytes(group) <= smallest + 3 * MIB
        assert torch_ext.group_info(group).gpu_route == "shared"


@placed(SHARED, CUDA_SHARED)
@pytest.mark.parametrize("method", ["allocate_shared", "open_shared"])
@pytest.mark.parametrize("from_the_start", [True, False], ids=["at first", "when growing"])
@on_every_rank
def test_if_one_rank_cannot_share_all_go_through_the_host_and_say_so_once(job, method, from_the_start):
    culprit = 0 if method == "allocate_shared" else job.size - 1
    with new_group() as group, mock.patch.object(logging.getLogger("torch_ext"), "handle") as log:
        if not from_the_start:
            job.check_group(group)
        with failing(method, lambda _: job.rank == culprit):
            check(job, *(Case(form, (100_000,)) for form in PRIMITIVES), group=group)
        job.check_group(group)
        assert torch_ext.group_info(group).gpu_route == ("host" if from_the_start else "shared")
    warnings = [call.args[0].getMessage() for call in log.call_args_list]
    assert len(warnings) == (job.rank == 0)
    for warning in warnings:
        assert 'takes the slower "host" route' in warning
        assert warning.endswith(f"because rank {culprit} cannot share device memory: out of luck")


@placed(SHARED_PAIR, CUDA_SHARED)
@on_every_rank
def test_the_buffer_is_freed_with_its_group(job):
    def in_use():
        dist.barrier()
        if not job.placement.cuda:
            return Path("/proc/self/maps").read_text().count("memfd:device")
        torch.cuda.ipc_collect()
        return torch.cuda.memory_allocated() // MIB

    before = in_use()
    with new_group() as group:
        job.check_group(group)
        during = in_use()
    assert in_use() <= before
    assert during > before or job.rank != 0


def releases():
    real = creator.DeviceApi.release_shared
    return mock.patch.object(creator.DeviceApi, "release_shared", side_effect=real, autospec=True)


@placed(SHARED, CUDA_SHARED)
@on_every_rank
def test_a_rank_gives_up_the_ticket_that_it_cannot_open(job):
    with releases() as release, failing("open_shared", lambda _: job.rank == 1), new_group() as group:
        job.check_group(group)
    assert release.call_count == (job.rank == 1)


@placed(SHARED, CUDA_SHARED)
def test_the_owner_gives_up_the_tickets_of_a_dead_rank(placement):
    def body(job):
        job.init()
        for count in (1, MIB):
            dist.all_reduce(job.full(1, count))
        dist.barrier()
        if job.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 1 died"):
            dist.barrier()
        with releases() as release:
            dist.destroy_process_group()
        assert not placement.cuda or torch.cuda.memory_allocated() < MIB
        return release.call_count

    assert run_fresh(placement, body, casualties=[1])[0] == 2  # For the bounce buffer and the last slots.


@placed(SHARED_PAIR)
@on_late_streams
def test_new_memory_is_shared_only_once_its_owner_is_done_with_it(job):
    open_shared, last_bytes = creator.DeviceApi.open_shared, set()

    def open_and_look(*arguments):
        memory = open_shared(*arguments)
        last_bytes.add(memory[-1].item())
        return memory

    with new_group() as group, mock.patch.object(creator.DeviceApi, "open_shared", open_and_look):
        job.check_group(group)
    assert job.rank == 0 or last_bytes == {LEFTOVER}


@placed(SHARED_PAIR, CUDA_SHARED)
@pytest.mark.parametrize("end", ["growth", "abort"])
@on_late_streams
def test_a_buffer_outlasts_the_kernels_that_read_it(job, end):
    with new_group() as group:
        with (stream := torch.Stream(job.device)):
            dist.all_reduce(tensor := written_late(job, 1), group=group)
        dist.barrier()
        group.abort() if end == "abort" else dist.all_reduce(job.full(0, MIB), group=group)
    with stream:
        assert_same(tensor, job.full(job.size, COUNT))
