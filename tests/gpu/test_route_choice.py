"""Which route each placement of ranks gets."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch_ext._backend.gpu import Location, Platform, choose_route

import torch_ext
from tests.jobs import on_every_rank, run_fresh
from tests.placements import PAIR, STAGED, Placement, placed


def locations(hosts, gpus, has_nccl=True):
    return [Location(int(host), gpu, has_nccl) for host, gpu in zip(hosts, gpus, strict=True)]


@pytest.mark.parametrize(
    ("hosts", "gpus", "with_nccl", "without"),
    [
        ("0", "a", "nccl", "shared"),
        ("000", "aaa", "shared", "shared"),
        ("000", "abc", "nccl", "host"),
        ("0011", "abcd", "nccl", "host"),
        ("0000", "aabb", "host", "host"),
        ("0011", "aabb", "host", "host"),
        ("01", "aa", "host", "host"),  # Containers that share a GPU but no memory.
    ],
)
def test_the_route_follows_from_the_placement(hosts, gpus, with_nccl, without):
    assert choose_route(locations(hosts, gpus), "auto") == with_nccl
    assert choose_route(locations(hosts, gpus, has_nccl=False), "auto") == without


def test_one_rank_without_nccl_rules_it_out():
    assert choose_route([Location(0, "a", True), Location(0, "b", False)], "auto") == "host"


@pytest.mark.parametrize("setting", ["shared", "nccl", "host"])
def test_a_route_can_be_forced(setting):
    assert choose_route(locations("00", "aa"), setting) == setting


@pytest.mark.parametrize("setting", ["shared", "nccl"])
def test_a_forced_route_that_cannot_work_is_refused(setting):
    with pytest.raises(ValueError, match=f"MYEXT_GPU_ROUTE={setting} needs"):
        choose_route(locations("00", "ab", has_nccl=False), setting)


@pytest.mark.parametrize(
    ("hip", "gpus", "route"),
    [
        # A GPU is (host, uuid, PCI bus). Every rank calls its GPU cuda:0.
        (None, [(0, "a", 1), (0, "b", 2)], "nccl"),
        (None, [(0, "a", 1), (0, "a", 1)], "shared"),
        (None, [(0, "MIG-a", 1), (0, "MIG-b", 1)], "nccl"),
        ("6.4", [(0, "a", 1), (0, "a", 1)], "shared"),
        ("6.4", [(0, "blank", 1), (0, "blank", 2)], "nccl"),
        ("6.4", [(0, "blank", 1), (1, "blank", 1)], "nccl"),
        ("6.4", [(0, "blank", 1), (0, "blank", 1), (0, "blank", 2)], "host"),
    ],
)
def test_gpus_are_told_apart_by_identity_on_cuda_and_rocm(hip, gpus, route, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    found = []
    for rank, (host, uuid, bus) in enumerate(gpus):
        properties = SimpleNamespace(uuid=uuid, pci_domain_id=0, pci_bus_id=bus, pci_device_id=0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, properties=properties: properties)
        platform = Platform(None, "default", rank, range(len(gpus)), host, None, "auto")
        found.append(platform.locate(torch.device("cuda:0")))
    assert platform.choose_route(found) == route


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


@pytest.mark.parametrize(("hosts", "gpus", "route"), [("aba", "012", "nccl"), ("aba", "010", "host")])
def test_ranks_on_several_hosts_agree_on_the_route(hosts, gpus, route):
    def body(job):
        job.init()
        job.check_group()
        return torch_ext.group_info().gpu_route

    assert run_fresh(Placement("spread", hosts, gpus=gpus), body) == [route] * 3


def test_the_setting_reaches_the_group():
    def body(job):
        for route in ("host", "nccl", "shared"):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("MYEXT_GPU_ROUTE", route)
                group = dist.new_group() if dist.is_initialized() else job.init()
            job.check_group(group)
            assert torch_ext.group_info(group).gpu_route == route

    run_fresh(Placement("one-gpu", "aa", gpus="00"), body)


def has_context():
    return torch._C._cuda_hasPrimaryContext(0)


@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_cpu_job_never_initialises_cuda(has_gpu):
    def body(job):
        touched = []
        if not has_gpu:
            torch.cuda._lazy_init = lambda: touched.append("initialised")
            Platform.find = Platform.is_capturing = lambda *_: touched.append("asked")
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
