"""How the engine between hosts is chosen, and what UCX may do to a process."""

import ctypes
import hashlib
import json
import os
import re
import secrets
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import torch_ext
from tests.faults.jobs import await_marks, common, die, error_of, mark, open_files
from tests.faults.test_leaks import holdings
from tests.ranks import init_group, run_placed
from tests.sources import ROOT
from torch_ext._backend.bootstrap.channel import GroupSpec
from torch_ext._backend.bootstrap.peer import PeerChannel
from torch_ext._backend.bootstrap.root import RootChannel
from torch_ext._backend.network import gloo, ucx


def new_group_under(**variables):
    with mock.patch.dict(os.environ, variables):
        return dist.new_group()


def test_the_setting_chooses_the_engine():
    def body(rank):
        chosen = [
            torch_ext.group_info(new_group_under(MYEXT_NETWORK=setting)).network.engine
            for setting in ("", "auto", " UCX", "Gloo ")
        ]
        unknown = error_of(new_group_under, MYEXT_NETWORK="tcp" if rank else "ucx")
        differing = error_of(new_group_under, MYEXT_NETWORK="gloo" if rank else "ucx")
        return (
            chosen,
            f"{unknown}\n{differing}",
            torch_ext.group_info(dist.new_group([0]) if rank == 0 else None),
        )

    (chosen, errors, alone), (same, _, _) = run_placed(body, "ab")
    assert chosen == same == ["ucx", "ucx", "ucx", "gloo"]
    assert alone.network is None
    assert_expected_inline(
        errors,
        """\
myext: could not set up group "5": rank 1: MYEXT_NETWORK='tcp' is not one of auto, gloo, ucx
myext: could not set up group "6": rank 1: MYEXT_NETWORK is gloo, but ucx on rank 0""",
    )


@pytest.mark.parametrize("lacking", [{1}, {0, 1}], ids=["one rank", "all ranks"])
def test_without_ucx_auto_takes_gloo_and_ucx_is_an_error(lacking):
    def body(rank):
        if rank in lacking:
            ucx._SONAME = "libabsent.so.0"
            ucx.find_library.cache_clear()
        with warnings.catch_warnings(record=True) as caught:
            init_group(rank, 2)
        dist.barrier()
        return (
            torch_ext.group_info().network.engine,
            len(caught),
            error_of(new_group_under, MYEXT_NETWORK="ucx"),
        )

    engines, warned, errors = zip(*run_placed(body, "ab", backend=None), strict=True)
    assert engines == ("gloo", "gloo")
    assert warned == (len(lacking) == 1, 0)
    assert common(errors).endswith(" 1: UCX is not installed: pip install libucx-cu12")


def test_the_devices_of_ucx_override_the_interface_of_gloo():
    def body(rank):
        group = new_group_under(MYEXT_NETWORK="ucx", UCX_NET_DEVICES="lo", GLOO_SOCKET_IFNAME="nowhere")
        return torch_ext.group_info(group).network.devices

    assert run_placed(body, "ab") == [("tcp/lo",)] * 2


@pytest.mark.parametrize(
    ("named", "expected"),
    [("eth0", ["eth0"]), (" ib0, eth0", ["ib0", "eth0", "mlx5_1:1"]), ("", ["mlx5_0:1", "mlx5_1:1"])],
)
def test_an_interface_brings_the_rdma_ports_of_its_card(tmp_path, monkeypatch, named, expected):
    for folder in ["net/ib0/device/infiniband/mlx5_1", "infiniband/mlx5_0", "infiniband/mlx5_1"]:
        (tmp_path / folder / "ports" / "1").mkdir(parents=True)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", named)
    assert ucx.choose_devices(tmp_path)[0 if named else 1 :] == expected


@pytest.mark.parametrize("devices, expected", [("lo", "inf"), ("lo,mlx5_0:1", "256k"), ("all", "256k")])
def test_only_rdma_makes_a_rendezvous(devices, expected):
    assert ucx.rendezvous_threshold(devices) == expected


def test_ucx_leaves_signals_and_the_environment_alone():
    def snapshot():
        status = Path("/proc/self/status").read_text()
        caught = int(re.search(r"SigCgt:\s*(\w+)", status)[1], 16)
        return caught & (2**31 - 1), dict(os.environ)  # The C library takes higher ones for its threads.

    def body(rank):
        before = snapshot()
        init_group(rank, 2)
        dist.barrier()
        assert snapshot() == before

    run_placed(body, "ab", backend=None, env={"MYEXT_NETWORK": "ucx"}, cold=True)


def test_ucx_does_not_start_the_gpus_driver(tmp_path):
    """A child that is forked after cuInit cannot use CUDA."""
    module = Path(find_spec("libucx").origin).with_name("lib") / "ucx" / "libuct_cuda.so.0"
    symbols = subprocess.run(["nm", "-Du", module], capture_output=True, text=True, check=True).stdout
    others = set(re.findall(r" ((?:cu|nvml)[A-Z]\w+)", symbols)) - {"cuInit"}
    source = "int starts; int cuInit(void) { ++starts; return 100; }"  # It has no device.
    source += "".join(f"int {name}(void) {{ return 100; }}" for name in others)
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{name}", "-o", tmp_path / name]
        subprocess.run(command, input=source, text=True, check=True)

    def body(rank):
        driver, _ = (ctypes.CDLL(tmp_path / name) for name in ("libcuda.so.1", "libnvidia-ml.so.1"))
        if rank == 0:
            init_group(rank, 2)
        else:
            with mock.patch.dict(os.environ, UCX_MODULES="all"):
                init_group(rank, 2)
        return ctypes.c_int.in_dll(driver, "starts").value > 0

    assert run_placed(body, "ab", backend=None, env={"MYEXT_NETWORK": "ucx"}, cold=True) == [False, True]


def test_ucx_connects_on_first_need():
    def sockets():
        return sum(name.startswith("socket:") for name in open_files().values())

    def body(rank):
        before = sockets()
        init_group(rank, 6)
        dist.barrier()
        dist.all_reduce(torch.ones(1 << 18))
        after_reducing = sockets() - before
        dist.barrier()
        dist.all_to_all_single(torch.empty(6), torch.ones(6))
        after_all_to_all = sockets() - before
        dist.barrier()
        return after_all_to_all - after_reducing

    # Until then each rank had only met its counterpart on the other host.
    assert min(run_placed(body, "aaabbb", backend=None, env={"MYEXT_NETWORK": "ucx"})) >= 2


@pytest.mark.parametrize("placement_of_ranks", ["aab", "abcab"])
def test_both_engines_give_the_same_bits(placement_of_ranks):
    def digest_under(engine, rank):
        group, digest = new_group_under(MYEXT_NETWORK=engine), hashlib.sha256()
        generator = torch.Generator().manual_seed(rank)
        for dtype in [torch.float32, torch.bfloat16]:
            for count in [1001, 300_001]:
                tensor = (torch.randn(count, generator=generator) * 3**rank).to(dtype)
                dist.reduce(tensor, 1, group=group)
                dist.all_reduce(tensor, dist.ReduceOp.AVG, group)
                digest.update(bytes(tensor.view(torch.uint8).numpy()))
        return digest.hexdigest()

    results = run_placed(
        lambda rank: (digest_under("ucx", rank), digest_under("gloo", rank)), placement_of_ranks
    )
    assert len({digest for pair in results for digest in pair}) == 1


def test_a_death_while_gloo_connects_leaves_nothing_behind():
    """Of two ranks the one with the lower port waits for the other, so there are several victims."""
    victims = range(3, 8)

    def body(rank):
        if rank in victims:
            gloo._AbandonableStore.wait = lambda *_: die()  # It has published its address by then.
        before = holdings()[0]
        for victim in victims:
            if rank in (0, 1, 2, victim):
                error = error_of(dist.new_group, [0, 1, 2, victim])
                assert re.search(f"rank {victim}:? died", error) and error.count("myext:") == 1, error
            else:
                dist.new_group([0, 1, 2, victim])
        after = holdings()[0]
        mark(rank)
        await_marks(0, 1, 2)
        return before, after

    results = run_placed(body, "abcdefgh", casualties=victims, env={"MYEXT_NETWORK": "gloo"})
    for before, after in results[:3]:
        assert after["threads"] <= before["threads"] and after["descriptors"] <= before["descriptors"]


def test_our_declarations_match_the_headers_of_ucx():
    headers = Path(find_spec("libucx").origin).with_name("include")
    command = [
        os.environ.get("CXX", "c++"),
        "-std=c++20",
        "-fsyntax-only",
        f"-I{ROOT / 'csrc'}",
        f"-I{headers}",
    ]
    done = subprocess.run([*command, Path(__file__).with_name("ucx_abi.cpp")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_set_up_values_of_1024_hosts_pass_a_tcp_store():
    """Rank 0 and the last of 8,192 ranks are real. The others only leave their entries in the store."""
    size = 8192
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    values = [secrets.token_urlsafe(1200) for _ in range(size)]  # As an address with eight RDMA ports.

    def spec(rank):
        return GroupSpec(
            server.clone(), "default", rank, range(size), timedelta(seconds=60), lambda rank: None
        )

    remote = mock.patch("torch_ext._backend.bootstrap.sockets.connect", return_value=None)
    with (
        remote,
        RootChannel(spec(0)) as root,
        PeerChannel(spec(size - 1)) as last,
        ThreadPoolExecutor() as pool,
    ):
        token, others = server.get("token").decode(), range(1, size - 1)
        for rank in others:  # One multi_set of them all takes the store ten seconds.
            server.set(f"{token}/1/{rank}", json.dumps({"rank": rank, "nonce": "", "value": values[rank]}))
        gathered = pool.submit(last.all_gather, lambda: values[-1])
        server.wait([f"{token}/1/{size - 1}"])
        assert root.all_gather(lambda: values[0]) == gathered.result() == values
