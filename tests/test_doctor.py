import contextlib
import io
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import torch_ext
from tests.integration.launch import run_as_torchrun
from tests.integration.training import CPU_ONLY
from torch_ext._backend.build import loader
from torch_ext._cli import doctor

DOCTOR = ["-m", "torch_ext", "doctor"]
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]
ALL_CHECKS = "ok: all_reduce, broadcast, all_gather, reduce_scatter, all_to_all, send/recv"


def run_command(arguments, **env):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True, timeout=300)


def run_on_ranks(world_size, env=None, patch=lambda rank: contextlib.nullcontext()):
    """Returns each rank's status, stdout and stderr."""

    def body(rank):
        out, err = io.StringIO(), io.StringIO()
        with patch(rank), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = doctor.main()
        return SimpleNamespace(returncode=status, stdout=out.getvalue(), stderr=err.getvalue())

    return run_as_torchrun(body, world_size, env=lambda rank: {**CPU_ONLY, **(env(rank) if env else {})})


def lines(result, label):
    assert result.returncode == 0, result.stderr
    return [line[14:] for line in result.stdout.splitlines() if line[:14].rstrip() == label]


def test_alone_it_describes_the_installation_and_checks_two_ranks():
    result = run_command(DOCTOR, MYEXT_HOST_ID="here", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert lines(result, "torch_ext") == [torch_ext.__version__]
    assert lines(result, "torch")[0].startswith(torch.__version__)
    assert lines(result, "build")[0].startswith(loader.build_in_use().kind)
    assert lines(result, "vector width") == [loader.load().vector_width()]
    assert "MYEXT_HOST_ID=here" in lines(result, "settings")[0]
    assert "torch_ext.register()" in lines(result, "warning")[0]
    assert lines(result, "host") == ["here: ranks 0, 1"]
    assert lines(result, "cpu checks") == [ALL_CHECKS]
    assert lines(result, "cuda checks") == [ALL_CHECKS] * torch.cuda.is_available()


@pytest.mark.slow
def test_under_torchrun_one_rank_reports_for_all():
    result = run_command([*TORCHRUN, "--nproc-per-node=3", *DOCTOR], MYEXT_HOST_ID="here")
    assert lines(result, "host") == ["here: ranks 0, 1, 2"]
    assert lines(result, "CPU route") == ["shared memory"]
    assert lines(result, "result") == ["all checks passed"]


def test_a_job_of_one_rank_passes():
    assert lines(run_on_ranks(1)[0], "result") == ["all checks passed"]


def test_it_shows_who_shares_which_host():
    first, *others = run_on_ranks(3, lambda rank: {"MYEXT_HOST_ID": "ab"[rank % 2]})
    assert lines(first, "host") == ["a: ranks 0, 2", "b: rank 1"]
    assert lines(first, "GPU") == ["none: ranks 0, 1, 2"]
    assert lines(first, "CPU route") == ["shared memory inside a host, UCX between hosts"]
    assert lines(first, "network") == ["tcp/lo: ranks 0, 1, 2"]
    assert "libucp.so.0" in lines(first, "UCX")[0]
    assert lines(first, "cpu checks") == [ALL_CHECKS]
    assert lines(first, "warning") == []
    assert [(other.returncode, other.stdout) for other in others] == [(0, "")] * 2


def test_it_shows_who_shares_which_gpu():
    @contextlib.contextmanager
    def two_gpus_but_none_on_rank_3(rank):
        cuda = mock.Mock(**{"is_available.return_value": rank != 3, "device_count.return_value": 2})
        cuda.get_device_properties = lambda index: SimpleNamespace(name="GPU", uuid=f"id{index}")
        with mock.patch.object(doctor, "torch", mock.Mock(wraps=torch, cuda=cuda, __version__="2")) as fake:
            fake.version = SimpleNamespace(hip=None, cuda=None)
            yield

    first = run_on_ranks(4, patch=two_gpus_but_none_on_rank_3)[0]
    assert lines(first, "GPU") == ["GPU (id0): ranks 0, 2", "GPU (id1): rank 1", "none: rank 3"]
    assert lines(first, "GPU route") == ["none, as not every rank has a GPU"]


def test_it_warns_of_ranks_on_one_machine_that_cannot_share_memory():
    def unreachable(rank):
        return mock.patch("torch_ext._backend.bootstrap.sockets.connect", return_value=None)

    [warning] = lines(run_on_ranks(2, patch=unreachable)[0], "warning")
    assert "do not all share memory" in warning


def test_it_warns_of_different_versions_of_torch():
    first = run_on_ranks(
        2, patch=lambda rank: mock.patch.object(doctor, "_describe_rank", lambda: info_of(rank))
    )[0]
    assert lines(first, "warning")[0].startswith("torch differs: 2.11 on rank 0; 2.12 on rank 1")


def info_of(rank):
    return doctor._RankInfo(machine="here", host_id="", torch=f"2.{11 + rank}", gpu=None, network_devices=())


def assert_fails(result, problem, cure):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "all checks passed" not in result.stdout
    found_problem, found_cure = result.stderr.split("\ncure: ")
    assert problem in found_problem
    assert cure in found_cure


def test_a_bad_setting_fails_with_the_cure():
    result = run_command(DOCTOR, MYEXT_GPU_ROUTE="fast")
    assert_fails(
        result, "MYEXT_GPU_ROUTE='fast' is not one of auto, shared, nccl, host", "Unset the variable"
    )


@pytest.mark.parametrize("value", ["all", "nonsense"])
def test_a_setting_of_one_rank_fails_on_all(value):
    for result in run_on_ranks(2, lambda rank: {"MYEXT_CHECKS": value} if rank else {}):
        assert_fails(result, "rank 1: MYEXT_CHECKS", "on every rank")


def test_half_a_launch_fails_with_the_cure():
    result = run_on_ranks(1, lambda rank: {"WORLD_SIZE": "2", "MASTER_ADDR": ""})[0]
    assert_fails(result, "MASTER_ADDR", "torchrun")


def test_a_wrong_result_on_one_rank_fails_on_all():
    def corrupt_rank_1(rank):
        def all_reduce(tensor, real=dist.all_reduce):
            real(tensor)
            tensor[-1] += rank

        return mock.patch.object(dist, "all_reduce", all_reduce)

    for result in run_on_ranks(2, patch=corrupt_rank_1):
        assert_fails(result, "all_reduce of cpu tensors gave a wrong result on rank 1", "torch_ext build")


def test_a_missing_compiler_fails_with_the_cure(tmp_path):
    if loader.build_in_use().kind == "prebuilt":
        pytest.skip("a prebuilt module needs no compiler")
    result = run_command(DOCTOR, TORCH_EXTENSIONS_DIR=str(tmp_path), CXX=str(tmp_path / "missing"))
    assert result.returncode == 1
    assert torch.__version__ in result.stdout
    assert "CXX" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_damaged_module_fails_with_the_cure(tmp_path):
    damaged = tmp_path / "_C.so"
    damaged.write_text("not a library")

    def use_damaged(rank):
        del sys.modules["torch_ext._C"]
        return mock.patch.object(loader, "ensure_built", return_value=loader.Build("cached", damaged))

    assert_fails(run_on_ranks(1, patch=use_damaged)[0], "could not load the C++ module", f"Delete {damaged}")
