"""Whatever keeps one rank from making a group is a clear error on all ranks."""
# ruff: noqa: E501 - pinned output cannot be wrapped

import contextlib
import os
import resource
import socket
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import torch_ext
from tests.faults.jobs import common, error_of, init_over_tcp
from tests.ranks import init_group, run_placed
from torch_ext._backend.build import loader
from torch_ext._backend.cores import cpu_quota


def init_error(env):
    return common(run_placed(lambda rank: error_of(init_group, rank, 3), "aab", backend=None, env=env))


def test_an_unknown_checks_setting_on_one_rank():
    assert_expected_inline(
        init_error(lambda rank: {"MYEXT_CHECKS": "off" if rank == 1 else ""}),
        """myext: could not set up group "default": rank 1: MYEXT_CHECKS='off' is not one of host, network, all""",
    )


def test_an_unknown_gpu_route_on_all_ranks():
    assert_expected_inline(
        init_error({"MYEXT_GPU_ROUTE": "fast"}),
        """myext: could not set up group "default": ranks 0, 1, 2: MYEXT_GPU_ROUTE='fast' is not one of auto, shared, nccl, host""",
    )


def test_checks_that_differ_between_ranks():
    assert_expected_inline(
        init_error(lambda rank: {"MYEXT_CHECKS": "all" if rank == 2 else ""}),
        """myext: could not set up group "default": rank 2: MYEXT_CHECKS is all, but network on rank 0""",
    )


@pytest.mark.parametrize("odd", [1, 2])
def test_checks_that_differ_within_one_host(odd):
    def env(rank):
        return {"MYEXT_CHECKS": "all" if rank == odd else ""}

    errors = run_placed(lambda rank: error_of(init_group, rank, 3), "aaa", backend=None, env=env)
    assert common(errors).endswith(f'"default": rank {odd}: MYEXT_CHECKS is all, but network on rank 0')


def test_gpu_routes_that_differ_between_ranks():
    assert_expected_inline(
        init_error(lambda rank: {"MYEXT_GPU_ROUTE": "" if rank else "host"}),
        """myext: could not set up group "default": ranks 1, 2: MYEXT_GPU_ROUTE is auto, but host on rank 0""",
    )


@pytest.mark.between_hosts
def test_an_unknown_network_interface_on_one_rank():
    message = init_error(lambda rank: {"GLOO_SOCKET_IFNAME": "nowhere" if rank == 2 else "lo"})
    assert message.startswith('myext: could not set up group "default": rank 2: ')
    assert "nowhere" in message


@pytest.mark.parametrize(("checks", "route"), [("host", "nccl"), ("network", "auto"), ("all", "shared")])
def test_settings_ignore_case_and_stray_spaces(checks, route):
    def env(rank):
        respell = [str, str.upper, lambda value: f" {value.title()}\t"][rank]
        settings = {"MYEXT_CHECKS": checks, "MYEXT_GPU_ROUTE": route, "MYEXT_HOST_ID": "north"}
        return {name: respell(value) for name, value in settings.items()}

    hosts = run_placed(lambda rank: torch_ext.group_info().hosts, "aaa", env=env)[0]
    assert [(host.name, host.ranks) for host in hosts] == [("north", (0, 1, 2))]


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_comes_is_named(absent):
    def body(rank):
        dist.barrier()
        return None if rank == absent else error_of(dist.new_group, timeout=timedelta(seconds=1))

    expected = f'myext: could not set up group "1": rank {absent} did not arrive within the timeout of 1 s'
    assert common(run_placed(body, "aaa")) == expected


@pytest.mark.parametrize("placement", ["aaaaa", "abaaaa"])
def test_a_host_may_have_more_ranks_than_the_listen_backlog_holds(placement):
    def body(rank):
        socket.SOMAXCONN = 1
        init_group(rank, len(placement))
        dist.all_reduce(total := torch.ones(1))
        return total.item(), len(torch_ext.group_info().hosts)

    assert set(run_placed(body, placement, backend=None)) == {(len(placement), len(set(placement)))}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"cpu.max": "max 100000"}, os.cpu_count()),
        ({"cpu/cpu.cfs_quota_us": "25000", "cpu/cpu.cfs_period_us": "50000"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, os.cpu_count()),
        ({}, os.cpu_count()),
    ],
    ids=["v2", "v2-unlimited", "v1", "v1-unlimited", "no-cgroup"],
)
def test_the_cpu_quota_is_read_from_either_version_of_cgroups(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_quota(tmp_path) == cores


@contextlib.contextmanager
def limited(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def spare_descriptors(count):
    with limited(resource.RLIMIT_NOFILE, 256), contextlib.ExitStack() as hoard:
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for descriptor in taken[:count]:
            os.close(descriptor)
        for descriptor in taken[count:]:
            hoard.callback(os.close, descriptor)
        yield


def spare_memory(size):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return limited(resource.RLIMIT_AS, pages * resource.getpagesize() + size)


def new_group_error(shortage):
    with shortage:
        try:
            group = dist.new_group()
        except dist.DistBackendError as error:
            return str(error)
    dist.barrier(group)
    return None


@pytest.mark.parametrize(("placement", "short"), [("aaa", 0), ("aaa", 1), ("aab", 0), ("aab", 2)])
def test_running_out_of_descriptors_at_any_step(placement, short):
    def body(rank):
        init_over_tcp(rank, 3)
        errors = []
        while error := new_group_error(
            spare_descriptors(len(errors)) if rank == short else contextlib.nullcontext()
        ):
            errors.append(error)
        return errors

    errors = run_placed(body, placement, backend=None)
    assert errors[0] and errors[0] == errors[1] == errors[2]
    for error in errors[0]:
        assert f"rank {short}: " in error and "too many open files" in error.lower()


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_fails_before_the_segment_is_passed_on(failing):
    def body(rank):
        fault = mock.patch.object(loader.load(), "Topology", side_effect=OSError("no topology"))
        error = new_group_error(fault if rank == failing else contextlib.nullcontext())
        assert new_group_error(contextlib.nullcontext()) is None
        return error

    assert f'"1": rank {failing}: no topology' in common(run_placed(body, "aaa"))


@pytest.mark.parametrize("short", [0, 2])
def test_running_out_of_memory(short):
    def body(rank):
        error = new_group_error(spare_memory(2 << 20) if rank == short else contextlib.nullcontext())
        assert new_group_error(contextlib.nullcontext()) is None
        return error.replace(f"rank {short}:", "rank N:")

    assert_expected_inline(
        common(run_placed(body, "aaa")),
        """myext: could not set up group "1": rank N: cannot map shared memory: Cannot allocate memory""",
    )
