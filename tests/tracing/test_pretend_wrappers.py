"""DDP, FSDP2, DTensor and pipelines run in a pretend world, on real, meta and fake tensors."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import torch_ext

from .parallel import Net, Step, fsdp2, mesh, pipeline, tensor_parallel, two_dimensional

pytestmark = pytest.mark.filterwarnings("ignore", "error:myext")
ON_DEVICE = {"real": contextlib.nullcontext, "meta": lambda: torch.device("meta"), "fake": FakeTensorMode}
BLOCKS, HEAD = 4 * 6 * 4 * 8, 6 * 4 * 3


@pytest.mark.parametrize("device", ON_DEVICE)
@pytest.mark.parametrize(
    ("wrap", "flops", "calls"),
    [
        (tensor_parallel, BLOCKS // 4 + HEAD, ["all_reduce blocks.0.1", "all_reduce blocks.1.1"]),
        (fsdp2, BLOCKS + HEAD, ["all_gather ", "all_gather blocks.0", "all_gather blocks.1"]),
        (
            two_dimensional,
            BLOCKS // 2 + HEAD,
            [
                "all_gather ",
                "all_gather blocks.0",
                "all_reduce blocks.0.1",
                "all_gather blocks.1",
                "all_reduce blocks.1.1",
            ],
        ),
    ],
)
def test_analyze_gives_this_ranks_share(wrap, flops, calls, device):
    with torch_ext.dry_run(world_size=4, rank=3), ON_DEVICE[device]():
        model, x = wrap(Net()), torch.ones(6, 4)
        report = torch_ext.analyze(model, x)
        assert torch_ext.analyze(model, x) == report
        step = torch_ext.analyze(Step(model), x.requires_grad_())
    assert (report.flops, step.flops) == (flops, 3 * flops)
    assert [f"{call.kind} {call.module}" for call in report.collectives] == calls
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    "wrap",
    [
        DistributedDataParallel,
        lambda model: DistributedDataParallel(model, find_unused_parameters=True),
        lambda model: DistributedDataParallel(model, static_graph=True, gradient_as_bucket_view=True),
        fsdp2,
        lambda model: fsdp2(model, mesh(2, 2, names=("replicas", "shards"))),
        lambda model: fsdp2(model, reshard_after_forward=2),
        two_dimensional,
    ],
    ids=["ddp", "ddp_with_unused", "static_ddp", "fsdp2", "hybrid", "partly_resharded", "two_dimensional"],
)
def test_meta_and_fake_training_logs_what_real_training_does(wrap):
    logs = []
    for device in ON_DEVICE.values():
        with device(), torch_ext.dry_run(world_size=4, rank=1) as log:
            model = wrap(Net())
            optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
            log.clear()
            for _ in range(3):
                model(torch.ones(6, 4)).backward()
                optimizer.step()
                optimizer.zero_grad()
        logs.append(log)
    assert logs[0] == logs[1] == logs[2] != []


@pytest.mark.parametrize("device", ON_DEVICE)
@pytest.mark.parametrize("shapes", [["input_args"], ["input_args", "output_args"]])
@pytest.mark.parametrize(
    ("kind", "stages_per_rank"),
    [(pipelining.Schedule1F1B, 1), (pipelining.ScheduleInterleaved1F1B, 2)],
)
def test_each_stage_of_a_pipeline_runs_alone(kind, stages_per_rank, shapes, device):
    for rank in (0, 1, 3):
        with torch_ext.dry_run(world_size=4, rank=rank) as log, ON_DEVICE[device]():
            step = pipeline(kind, shapes, stages_per_rank, "meta" if device == "meta" else "cpu")
            step()
            log.clear()
            step()
        neighbours = 2 * stages_per_rank - (rank in (0, 3))
        expected = [("recv", 32)] * 4 * neighbours + [("send", 32)] * 4 * neighbours
        assert sorted((call.kind, call.input_bytes + call.output_bytes) for call in log) == expected


def test_a_mesh_on_the_meta_device_and_one_whose_dry_run_has_ended():
    with torch_ext.dry_run(world_size=4), torch.device("meta"):
        model, x = fsdp2(Net(), init_device_mesh("meta", (4,))), torch.ones(6, 4)
        assert torch_ext.analyze(model, x).flops == BLOCKS + HEAD
    with pytest.raises(RuntimeError, match="call analyze inside that dry run"):
        torch_ext.analyze(model, x, world_size=4)


def test_only_the_first_stage_can_do_without_its_input_shapes():
    with torch_ext.dry_run(world_size=2, rank=0) as log:
        pipeline(pipelining.ScheduleGPipe, [])()
    assert [call.kind for call in log[-8:]] == ["send"] * 4 + ["recv"] * 4
    with torch_ext.dry_run(world_size=2, rank=1), pytest.raises(RuntimeError, match="Pass input_args"):
        pipeline(pipelining.ScheduleGPipe, [])()
