import argparse
import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from expecttest import assert_expected_inline

from tests.ranks import run_ranks
from tests.torchscript import HAS_TORCHSCRIPT
from torch_ext._cli.bench import counting, flags, report, timing, workloads
from torch_ext._cli.bench.buffers import Buffers
from torch_ext._cli.bench.openmpi import find_mpirun
from torch_ext._cli.bench.peers import CopyPeer, NoopPeer, TorchPeer
from torch_ext._cli.bench.plan import OPS, PROGRAMS, SIZED_OPS, Case
from torch_ext._cli.usage import UsageError

CPU = torch.device("cpu")


def plan_for(*words):
    parser = argparse.ArgumentParser()
    flags.add_arguments(parser)
    return flags.make_plan(parser.parse_args(words))


def bench_command(*words):
    return [sys.executable, "-m", "torch_ext", "bench", "--rounds", "2", *map(str, words)]


def run_bench(*words, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(bench_command(*words), capture_output=True, text=True, timeout=240, env=environment)


@pytest.mark.parametrize(
    ("words", "field", "expected"),
    [
        ([], "sizes", [4096, 65536, 2**20, 2**24, 2**26]),
        ([], "ops", ["all_reduce", "all_gather", "reduce"]),
        (["--sizes", "1m,4", "64KiB"], "sizes", [4, 65536, 2**20]),
        (["--sizes", "64", "KB", "1.5 k, 8B,", "--sizes", "8"], "sizes", [8, 1536, 65536]),
        (["--ops", "All-Reduce, allgather", "PingPong"], "ops", ["all_reduce", "all_gather", "ping_pong"]),
        (["--ops", "all", "reduce"], "ops", ["all_reduce"]),
        (["--ops", "DDP"], "ops", ["ddp_communication", "ddp_compute"]),
        (["--dtypes", "BF16,float16,bfloat16"], "dtypes", ["bfloat16", "float16"]),
        (["--peers", "Gloo", "myext"], "peers", ["myext", "gloo"]),
        (["--all", "--sizes", "4"], "ops", list(OPS)),
        (["--all", "--sizes", "4"], "modes", ["sync", "async"]),
        (["--device", "CPU"], "device", "cpu"),
    ],
)
def test_flags_work_as_people_type_them(words, field, expected):
    assert getattr(plan_for(*words), field) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sizes", "4q"], "--sizes: '4q'"),
        (["--sizes", "0"], "--sizes: '0'"),
        (["--sizes", "1.5"], "--sizes: '1.5'"),
        (["--sizes", ""], "--sizes: ''"),
        (["--sizes", "100000g"], "--sizes: .* GiB of memory"),
        (["--ops", "all_reduce,scan"], "--ops: unknown value 'scan'"),
        (["--ops", "fp32"], "--ops: unknown value 'fp32'"),
        (["--ops", ","], "--ops: the list is empty"),
        (["--ops", "ping_pong", "--ranks", "1"], "ping_pong needs at least 2 ranks"),
        (["--hosts", "3"], "--hosts: 2 ranks cannot fill 3 hosts"),
        (["--peers", "nccl"], "--peers: nccl needs --device cuda"),
        (["--json", "no/such/folder.json"], "--json: cannot write"),
        (["--plot", "plot.txt"], "--plot: 'plot.txt' must end in"),
    ],
)
def test_a_bad_flag_is_named(words, message):
    with pytest.raises(UsageError, match=message):
        plan_for(*words)


def test_bus_bytes_follow_nccl_tests():
    assert {op: Buffers(Case(op, "float32", "sync", 1600), 0, 4, CPU).bus_bytes() for op in SIZED_OPS} == {
        "all_reduce": 2400,
        "all_gather": 4800,
        "reduce": 1600,
        "reduce_scatter": 1200,
        "broadcast": 1600,
        "all_to_all": 1200,
        "ping_pong": 1600,
    }


def test_the_report_gives_medians_spreads_and_ratios():
    def result(case, bus_bytes, **microseconds):
        timings = {peer: report.Timing([t / 1e6 for t in times]) for peer, times in microseconds.items()}
        return report.Result(case, timings, bus_bytes)

    setup = report.Setup("today", {"torch": "2.13.0"}, "Z80", 2, None, 2, 1, 1, None, 3)
    results = [
        result(Case("all_reduce", "float32", "sync", 4096), 4096, myext=[9, 10, 13], gloo=[2000], copy=[1]),
        result(Case("all_reduce", "float32", "sync", 2**20), 2**20, myext=[100], gloo=[50], copy=[40]),
        result(Case("barrier", mode="sync"), None, myext=[5], gloo=[100], openmpi=[1]),
    ]
    assert_expected_inline(
        report.as_text(setup, results),
        """\
ranks: 2, threads per rank: 1, hosts: 1; Z80, 2 cores
torch 2.13.0
Microseconds per call: the median over 3 rounds of the slowest rank, +- half the interquartile range.
size: each rank's input. GB/s: myext's bus bandwidth. copy: a local copy. noop: a do-nothing backend.

| operation               |  size |      myext |        gloo |    openmpi |       copy | GB/s |
| ----------------------- | ----- | ---------- | ----------- | ---------- | ---------- | ---- |
| all_reduce float32 sync | 4 KiB | 10.0 +-10% | 2,000  +-0% |          - | 1.00  +-0% | 0.41 |
|                         | 1 MiB |  100  +-0% |  50.0  +-0% |          - | 40.0  +-0% | 10.5 |
| barrier sync            |       | 5.00  +-0% |   100  +-0% | 1.00  +-0% |          - |    - |

| times faster than gloo  |      | 4 KiB | 1 MiB |
| ----------------------- | ---- | ----- | ----- |
| all_reduce float32 sync |      |   200 |  0.50 |
| barrier sync            | 20.0 |       |       |

| times faster than openmpi |      |
| ------------------------- | ---- |
| barrier sync              | 0.20 |""",
    )


def test_a_sample_is_the_slowest_ranks_time_for_one_transfer():
    def body(rank):
        clock = SimpleNamespace(now=0.0)
        timing.time = SimpleNamespace(perf_counter=lambda: clock.now)

        def taking(seconds):
            return lambda: setattr(clock, "now", clock.now + seconds)

        trials = {
            "uneven": timing.Trial(taking(1e-4 * (1 + rank)), align=taking(1)),
            "round trip": timing.Trial(taking(4), align=taking(1), transfers_per_call=2),
            "fresh": timing.Trial(taking(3), align=taking(1), write_input=taking(5)),
        }
        return timing.measure(trials, 3, CPU)

    for samples in run_ranks(body, 2, backend="gloo"):
        expected = {"uneven": 2e-4, "round trip": 2, "fresh": 3}
        assert samples == {name: pytest.approx([seconds] * 3) for name, seconds in expected.items()}


def test_a_peer_that_moves_nothing_fails_the_check():
    def body(rank):
        peer = NoopPeer()
        caught = set()
        for op in SIZED_OPS:
            try:
                workloads.prepare(Case(op, "bfloat16", "sync", 64), {"idle": peer}, CPU)
            except workloads.WrongResult:
                caught.add(op)
        return caught

    assert set.union(*run_ranks(body, 2, backend="gloo")) == set(SIZED_OPS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "peer"), [("ddp_compute", NoopPeer), ("fsdp2_step", CopyPeer), ("tp_decode", CopyPeer)]
)
def test_a_program_that_does_not_communicate_fails_the_check(op, peer):
    def body(rank):
        with pytest.raises(workloads.WrongResult, match=f"idle gave a wrong result for {op}"):
            workloads.prepare(Case(op), {"idle": peer()}, CPU)

    run_ranks(body, 2, backend="gloo")


def test_repeated_calls_keep_the_values_finite():
    def body(rank):
        case = Case("all_reduce", "float16", "sync", 64)
        call = workloads.prepare(case, {"gloo": TorchPeer("gloo")}, CPU).trials["gloo"].call
        for _ in range(20):
            call()
        return call.args[0].isfinite().all().item()

    assert run_ranks(body, 2, backend="gloo") == [True, True]


@pytest.mark.slow
def test_a_run_checks_and_times_every_operation_on_every_peer(tmp_path):
    ops = [op for op in OPS if op != "ddp_communication"]  # The same code as ddp_compute, and slower.
    output = ("--json", tmp_path / "run.json", "--plot", tmp_path / "run.png")
    result = run_bench("--ops", *ops, "--sizes", "5000", "--modes", "all", *output)
    assert result.returncode == 0, result.stderr
    assert "times faster than gloo" in result.stdout
    assert "[18/20] ddp_compute" in result.stderr
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")

    document = json.loads((tmp_path / "run.json").read_text())
    assert (document["format_version"], document["setup"]["ranks"]) == (1, 2)
    assert list(dict.fromkeys(row["op"] for row in document["results"])) == ops
    for row in document["results"]:
        limits = {"fsdp2_step": {"copy"}, "tp_decode": {"copy", "noop"}}.get(row["op"], {"noop"})
        expected = {"myext", "gloo", *limits} | ({"copy"} if row["size"] else set())
        if find_mpirun() and row["op"] not in PROGRAMS:
            expected.add("openmpi")
        assert set(row["peers"]) == expected
        assert all(len(peer["samples_us"]) == 2 for peer in row["peers"].values())


@pytest.mark.slow
def test_a_run_on_pretend_hosts():
    result = run_bench("--ranks", 3, "--hosts", 2, "--sizes", "4k", "--dtypes", "bf16", "--ops", *SIZED_OPS)
    assert result.returncode == 0, result.stderr
    assert "hosts: 2 pretend, myext on ucx, Open MPI on TCP between all ranks" in result.stdout
    assert "all_gather bfloat16 sync" in result.stdout


@pytest.mark.slow
def test_a_run_under_torchrun_reports_once():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    python, *bench = bench_command("--ops", "barrier")
    result = subprocess.run(
        [python, *torchrun, f"--master-port={port}", *bench],
        capture_output=True,
        text=True,
        timeout=240,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("times faster than gloo") == 1


@pytest.mark.slow
def test_a_failing_rank_fails_the_run():
    result = run_bench("--peers", "gloo", GLOO_SOCKET_IFNAME="no-such-link")
    assert result.returncode == 1
    assert "a benchmark rank failed" in result.stderr


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_run_on_the_gpu():
    result = run_bench("--device", "cuda", "--ops", *SIZED_OPS, "ddp_compute", "--sizes", "4k")
    assert result.returncode == 0, result.stderr
    assert torch.cuda.get_device_name() in result.stdout


def test_counting_refuses_the_flags_of_collectives():
    with pytest.raises(UsageError, match="--counting takes only --rounds and --threads"):
        counting.main(argparse.Namespace(ops=["all_reduce"]))


@pytest.mark.slow
def test_counting_is_timed_beside_fvcore():
    pytest.importorskip("transformers")
    done = run_bench("--counting", "--rounds", 1)
    assert done.returncode == 0, done.stderr
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in done.stdout.splitlines()[-3:]]
    assert [row[0] for row in rows] == ["4.11G", "17.58G", "31.46T"]
    assert [bool(row[3]) for row in rows] == [HAS_TORCHSCRIPT, HAS_TORCHSCRIPT, False]
