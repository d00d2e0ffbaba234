"""Which route each placement of ranks gets."""

import pytest
import torch
import torch.distributed as dist

import torch_ext
from tests import stand_in
from tests.jobs import on_every_rank, run_fresh
from tests.placements import PAIR, STAGED, placed
from torch_ext._backend.device import DeviceApi


def outcome(job, hosts, gpus, buses=None, *, without_nccl=(), hip=None, setting="auto"):
    """The route or the error of a group of the job's first ranks, with these hosts, GPUs and PCI buses."""
    is_member = job.rank < len(hosts)
    with pytest.MonkeyPatch.context() as patch:
        if is_member:
            card = stand_in.properties(gpus[job.rank], ord((buses or gpus)[job.rank]))
            patch.setattr(torch.cuda, "get_device_properties", lambda device: card)
            patch.setattr(torch.version, "hip", hip)
            patch.setattr(dist, "is_nccl_available", lambda: job.rank not in without_nccl)
            patch.setenv("MYEXT_HOST_ID", hosts[job.rank])
            patch.setenv("MYEXT_GPU_ROUTE", setting)
        group = dist.new_group(list(range(len(hosts))))
        if not is_member:
            return None
        try:
            job.check_group(group)
            return torch_ext.group_info(group).gpu_route
        except dist.DistBackendError as error:
            return str(error).partition("\nFlight records")[0]
        finally:
            dist.destroy_process_group(group)


def route_of(job, hosts, *cards, **options):
    outcomes = job.run(lambda member: outcome(member, hosts, *cards, **options))[: len(hosts)]
    assert len(set(outcomes)) == 1, outcomes
    return outcomes[0]


@placed(STAGED)
@pytest.mark.parametrize(
    ("hosts", "gpus", "with_nccl", "without"),
    [
        ("a", "0", "nccl", "shared"),
        ("aaa", "000", "shared", "shared"),
        ("aaa", "012", "nccl", "host"),
        ("aba", "012", "nccl", "host"),
        ("aaa", "001", "host", "host"),
        ("aba", "010", "host", "host"),
        ("ab", "00", "host", "host"),  # Containers that share a GPU but no memory.
    ],
)
def test_the_route_follows_from_the_placement_and_all_ranks_need_nccl(job, hosts, gpus, with_nccl, without):
    assert route_of(job, hosts, gpus) == with_nccl
    assert route_of(job, hosts, gpus, without_nccl=[len(hosts) - 1]) == without


@placed(STAGED)
@pytest.mark.parametrize("setting", ["shared", "nccl", "host"])
def test_a_route_can_be_forced(job, setting):
    assert route_of(job, "aa", "00", setting=setting) == setting


@placed(STAGED)
@pytest.mark.parametrize("setting", ["shared", "nccl"])
def test_a_forced_route_that_cannot_work_is_refused(job, setting):
    errors = job.run(lambda member: outcome(member, "aaa", "012", without_nccl=[1], setting=setting))
    assert all(f"MYEXT_GPU_ROUTE={setting} needs" in error for error in errors)


@placed(STAGED)
@pytest.mark.parametrize(
    ("hip", "hosts", "gpus", "buses", "route"),
    [
        pytest.param(None, "aa", "01", "00", "host", id="MIG slices of one card"),
        pytest.param(None, "aa", "01", "01", "nccl", id="MIG slices of two cards"),
        pytest.param(None, "aa", "00", "00", "shared", id="one MIG slice"),
        pytest.param(None, "ab", "01", "00", "nccl", id="one bus on two hosts"),
        pytest.param("6.4", "aa", "00", "00", "shared", id="one AMD card"),
        pytest.param("6.4", "aa", "00", "01", "nccl", id="AMD cards with one id"),
        pytest.param("6.4", "ab", "00", "00", "nccl", id="AMD cards with one id and bus"),
        pytest.param("6.4", "aa", "01", "00", "nccl", id="partitions of one AMD card"),
        pytest.param("6.4", "aaa", "000", "001", "host", id="three ranks on two AMD cards"),
    ],
)
def test_cards_are_told_apart_by_identity_on_cuda_and_rocm(job, hip, hosts, gpus, buses, route):
    assert route_of(job, hosts, gpus, buses, hip=hip) == route


@placed(STAGED)
@on_every_rank
def test_each_group_chooses_for_itself_at_its_first_gpu_collective(job):
    for ranks, route in [([0, 1], "shared"), ([1, 2], "nccl")]:
        group = dist.new_group(ranks)
        if job.rank in ranks:
            dist.barrier(group)
            assert torch_ext.group_info(group).gpu_route is None
            job.check_group(group)
            assert torch_ext.group_info(group).gpu_route == route
            dist.destroy_process_group(group)


def has_context():
    return torch._C._cuda_hasPrimaryContext(0)


@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_cpu_job_never_initialises_cuda(has_gpu):
    def body(job):
        touched = []
        if not has_gpu:
            torch.cuda._lazy_init = lambda: touched.append("initialised")
            DeviceApi.locate = DeviceApi.is_capturing = lambda *_: touched.append("asked")
        job.init()
        job.check_group(dist.new_group())
        dist.all_reduce(job.full(0), async_op=True).get_future().wait()
        for work in (dist.isend(job.full(0), job.next), dist.irecv(job.full(0), job.previous)):
            work.wait()
        dist.all_gather_object([None, None], job.rank)
        dist.barrier()
        assert torch_ext.group_info().gpu_route is None
        dist.destroy_process_group()
        assert not touched
        assert not torch.cuda.is_initialized()
        assert not (has_gpu and has_context())

    run_fresh(PAIR, body)
