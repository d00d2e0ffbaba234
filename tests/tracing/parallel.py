"""A small model, and the ways in which torch spreads one over ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)) for _ in range(2)))
        self.head = nn.Linear(4, 3)

    def forward(self, x, fails=False):
        x = self.blocks(x).tanh()
        if fails:
            raise KeyError
        return self.head(x).square().sum()


class Step(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        self.model(x).backward()


def mesh(*shape, names=None):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def fsdp2(model, device_mesh=None, **options):
    device_mesh = device_mesh or mesh()
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, mesh=device_mesh, **options)
    return model


def fsdp1(model, **options):
    policy = fsdp.wrap.CustomPolicy(lambda module: module in list(model.blocks))
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )


def tensor_parallel(model, device_mesh=None):
    plan = {"blocks.*.0": ColwiseParallel(), "blocks.*.1": RowwiseParallel()}
    return parallelize_module(model, device_mesh or mesh(), plan)


def two_dimensional(model):
    grid = mesh(dist.get_world_size() // 2, 2, names=("data", "tensor"))
    return fsdp2(tensor_parallel(model, grid["tensor"]), grid["data"])


def pipeline(kind, shapes, stages_per_rank=1, device="cpu"):
    size, rank = dist.get_world_size(), dist.get_rank()
    stages = []
    for index in range(rank, size * stages_per_rank, size):
        examples = {
            name: torch.ones(2, 4, requires_grad=index > 0 or name == "output_args") for name in shapes
        }
        stage = pipelining.PipelineStage(
            nn.Linear(4, 4), index, size * stages_per_rank, torch.device(device), **examples
        )
        stages.append(stage)
    schedule = kind(stages if stages_per_rank > 1 else stages[0], 4, loss_fn=nn.MSELoss())

    def step():
        losses = []
        inputs = [torch.ones(8, 4)] if any(stage.is_first for stage in stages) else []
        schedule.step(*inputs, target=torch.ones(8, 4), losses=losses)
        return losses

    return step
