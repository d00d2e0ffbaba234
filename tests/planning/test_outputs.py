"""The table, the JSON, the time model, the trace, the command and the example."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import torch_ext
from examples import llama_layouts
from torch_ext import Hardware
from torch_ext._cli.main import main

from .test_costs import BATCH, PRODUCT, WEIGHT, WIDTH, layers, sharded
from .tools import plan_of, training

SAMPLE = Path(__file__).parent / "data" / "plan_1.json"
SAMPLE_PROGRAM = """
import torch, torch.distributed as dist

def setup():
    model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    model[0].register_forward_hook(lambda module, args, y: dist.all_reduce(y.detach()))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def step():
        model(torch.ones(3, 4)).sum().backward()
        optimizer.step()
        if dist.get_rank() == 1:
            dist.isend(torch.ones(5), 0)

    return step
"""


def sample_plan():
    names = {}
    exec(compile(SAMPLE_PROGRAM, "train.py", "exec"), names)
    return torch_ext.plan(names["setup"], 2, "all")


def assert_holds(new, stored):
    """Keys may be added, and messages reworded."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"message"}:
            assert_holds(new[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(new, stored, strict=True):
            assert_holds(*pair)
    else:
        assert new == stored


def test_the_json_keeps_format_1():
    document = json.loads(sample_plan().to_json())
    assert_holds(document, json.loads(SAMPLE.read_text()))
    assert "train.py:13" in document["problems"][0]["message"]


def test_the_table_stays_short_and_names_stay_text():
    def step(rank):
        dist.all_reduce(torch.empty(256 << (rank % 8)), group=dist.new_subgroups(1, group_desc="a|b\n")[0])

    text = str(plan_of(step, 16, warmup=0))
    rows = [[cell.strip() for cell in line.split(" | ")] for line in text.splitlines()]
    assert ["| memory", "ranks 4, 12", "ranks 5, 13", "ranks 6, 14", "ranks 7, 15 |"] in rows
    assert ["| ranks 7, 15", r"'a\|b\n'", "1", "all_reduce", "1", "128 KiB", "0 B |"] in rows
    assert len(rows) < 35


def product():
    return torch.empty(BATCH, WIDTH) @ torch.empty(WIDTH, WIDTH)


# A product takes a second, and so does sending a weight.
UNIT = Hardware(flops=PRODUCT, bandwidth=WEIGHT, latency=0)


def parts(estimate):
    seconds = (estimate.compute_seconds, estimate.exposed_communication_seconds, estimate.idle_seconds)
    assert sum(seconds) == pytest.approx(estimate.step_seconds)
    return pytest.approx(seconds)


@pytest.mark.parametrize(("async_op", "exposed"), [(False, 3), (True, 1)])
def test_only_an_asynchronous_call_hides_behind_compute(async_op, exposed):
    def step(rank):
        work = dist.all_reduce(torch.empty(2, WIDTH, WIDTH), async_op=async_op)  # 1.5 times its bytes.
        product(), product()
        work and work.wait()

    estimate = plan_of(step, ranks=[0]).estimate(UNIT)
    assert parts(estimate) == (2, exposed, 0)
    assert estimate.mfu == pytest.approx(2 / (2 + exposed))
    assert "a model" in str(estimate)


@pytest.mark.parametrize(("peer", "seconds"), [(1, 1 + 0.25), (2, 4 + 0.5)])
def test_a_call_between_hosts_takes_the_network(peer, seconds):
    network = {"ranks_per_host": 2, "network_bandwidth": WEIGHT / 4, "network_latency": 0.5}
    plan = plan_of(lambda rank: dist.send(torch.empty(WIDTH, WIDTH), peer), ranks=[0])
    assert plan.estimate(Hardware(flops=1, bandwidth=WEIGHT, latency=0.25, **network)).step_seconds == seconds


@pytest.mark.parametrize(("members", "seconds"), [([0, 4], 8 + 2), ([0, 1, 4, 5], 1.5 * 8 / 2 + 4)])
def test_members_on_one_host_add_up_their_links(members, seconds):
    network = {"ranks_per_host": 4, "network_bandwidth": WEIGHT / 8, "network_latency": 1}
    plan = plan_of(
        lambda rank: dist.all_reduce(torch.empty(WIDTH, WIDTH), group=dist.new_group(members)), 8, [0]
    )
    assert plan.estimate(Hardware(flops=1, bandwidth=WEIGHT, latency=0, **network)).step_seconds == seconds


def test_efficiency_and_memory_bandwidth():
    hardware = Hardware(flops=PRODUCT, efficiency=0.5, memory_bandwidth=WEIGHT, bandwidth=1, latency=0)
    estimate = plan_of(lambda rank: (product(), torch.empty(WIDTH, WIDTH).relu()), 1).estimate(hardware)
    assert (estimate.step_seconds, estimate.mfu) == (2 + 2, 0.25)


def test_one_stage_shows_its_pipelines_bubble():
    def setup():
        stage = PipelineStage(layers(1), dist.get_rank(), 4, torch.device("cpu"))
        schedule, x = ScheduleGPipe(stage, 5), torch.randn(5 * BATCH, WIDTH)
        return lambda: schedule.step(*[x][: stage.is_first])

    estimate = torch_ext.plan(setup, 4).estimate(Hardware(flops=PRODUCT, bandwidth=1e18, latency=0))
    assert (estimate.step_seconds, estimate.idle_seconds) == pytest.approx((5 + 3, 3))


def plan_for(make):
    def setup():
        model = make()
        return training(model, torch.randn(BATCH, WIDTH), torch.optim.SGD(model.parameters()))

    return torch_ext.plan(setup, 4)


def test_ddp_hides_all_buckets_but_the_last():
    plan = plan_for(lambda: nn.parallel.DistributedDataParallel(layers(), bucket_cap_mb=0.001))
    assert parts(plan.estimate(Hardware(flops=PRODUCT, bandwidth=3 * WEIGHT, latency=0))) == (8, 0.5, 0)


def test_fsdp_hides_all_but_its_first_gather_and_last_reduction_if_it_has_streams():
    plan, call = plan_for(sharded), 0.25
    for streams, exposed in ((True, 2), (False, 9)):
        hardware = Hardware(flops=PRODUCT, bandwidth=3 * WEIGHT, latency=0, streams=streams)
        assert parts(plan.estimate(hardware)) == (8, exposed * call, 0)


def test_the_trace_has_compute_calls_and_memory():
    plan = plan_for(sharded)
    estimate = plan.estimate(UNIT)
    events = json.loads(estimate.to_chrome_trace())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    compute, calls = (
        [event for event in events if event["ph"] == "X" and event["tid"] == tracks[name]]
        for name in ("compute", "group 'default' (ranks 0-3)")
    )
    assert [event["name"] for event in compute] == [
        *(f"forward {n}" for n in "012"),
        *(f"backward {n}" for n in "210"),
    ]
    assert [event["name"] for event in calls] == [call.kind for call in plan.ranks[0].collectives]
    assert calls[-1]["ts"] + calls[-1]["dur"] == pytest.approx(1e6 * estimate.step_seconds)
    assert (
        max(sum(event["args"].values()) for event in events if event["ph"] == "C") == plan.ranks[0].peak_bytes
    )


@pytest.mark.parametrize(
    "bad",
    [
        {"flops": 0},
        {"flops": None},
        {"bandwidth": float("nan")},
        {"latency": -1},
        {"latency": "1"},
        {"efficiency": 60},
        {"ranks_per_host": 1.5},
        {"ranks_per_host": 8},
    ],
)
def test_bad_hardware(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        Hardware(**{"flops": 1, "bandwidth": 1, "latency": 0} | bad)


def test_a_step_that_hangs_has_no_time():
    with pytest.raises(ValueError, match="would never end"):
        sample_plan().estimate(UNIT)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("train.py").write_text(SAMPLE_PROGRAM + "def leaves(): raise SystemExit(0)\n")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["torch_ext", "plan", *line.split()])
        try:
            status = main()
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_the_command_fails_on_a_problem(command):
    status, output, progress = command("train.py:setup --world-size 3 --json plan.json")
    assert (status, progress.splitlines()[-1]) == (1, "planned 3 of 3 ranks")
    assert "train.py:13" in output
    assert json.loads(Path("plan.json").read_text())["problems"][0]["ranks"] == [0, 1]


def test_the_command_estimates_and_traces(command):
    hardware = "--flops 1e9 --bandwidth 1e9 --latency 1e-6"
    status, output, _ = command(f"train.py:setup --world-size 9 --ranks 0,4-5 {hardware} --trace step.json")
    assert (status, "MFU" in output) == (0, True)
    assert {event["pid"] for event in json.loads(Path("step.json").read_text())["traceEvents"]} == {0, 4, 5}


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("absent.py", "no file 'absent.py'"),
        ("train.py:setup --memory 80", "not a size"),
        ("train.py:setup --json /dev/full", "cannot write '/dev/full': No space"),
        ("absent.py:setup", "no file 'absent.py'"),
        ("train.py:absent", "no function 'absent'"),
        ("train.py:leaves", "SystemExit"),
        ("train.py:setup --ranks 2", "names rank 2"),
        ("train.py:setup --ranks 1-0", "a list such as"),
        ("train.py:setup --trace t.json --flops 1", "needs --bandwidth, --latency"),
        ("train.py:setup --json absent/plan.json", "cannot write"),
    ],
)
def test_the_command_names_its_errors(command, line, text):
    status, _, error = command(f"{line} --world-size 2")
    assert (status, text in error) == (2, True)


def test_the_example_compares_three_layouts(capsys):
    llama_layouts.main(
        llama_layouts.Config(layers=4, width=256, hidden=512, head=32, vocabulary=64, length=16)
    )
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:4]]
    assert rows == ["fsdp", "fsdp_and_tensor_parallel", "fsdp_and_pipeline"]
