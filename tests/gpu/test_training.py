"""torch's parallel training and tracing on each route, against one process that has the whole batch."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_ext
from tests.collectives.forms import all_gather_single
from tests.jobs import on_every_rank, run_fresh
from tests.placements import CUDA, CUDA_NCCL, CUDA_SHARED, NCCL, ROUTES, SHARED, Placement, placed
from tests.torchscript import needs_torchscript

on_every_route = placed(*ROUTES)


def make_model(job, *middle):
    """In float64, which TF32 leaves alone."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 7), *middle, nn.Tanh(), nn.Linear(7, 2)).to(job.device, torch.float64)


def train(job, model, share):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        batch = torch.randn(job.size, 4, 6, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(batch[share].reshape(-1, 6).to(job.device, torch.float64)).square().mean().backward()
        optimizer.step()
    return model


def check_ddp(job, model, convert=lambda model: model):
    expected = train(job, copy.deepcopy(model), ...)
    parallel = DistributedDataParallel(convert(model), device_ids=[job.device])
    torch.testing.assert_close(train(job, parallel, job.rank).module.state_dict(), expected.state_dict())


def check_fsdp(job, mesh):
    model, expected = make_model(job), train(job, make_model(job), ...)
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    weights = [parameter.full_tensor() for parameter in train(job, model, job.rank).parameters()]
    torch.testing.assert_close(weights, list(expected.parameters()))


@on_every_route
@on_every_rank
def test_ddp(job):
    check_ddp(job, make_model(job))


@placed(*CUDA)
@on_every_rank
def test_sync_batch_norm_in_training(job):
    check_ddp(job, make_model(job, nn.BatchNorm1d(7)), nn.SyncBatchNorm.convert_sync_batchnorm)


@on_every_route
@on_every_rank
def test_fsdp2(job):
    check_fsdp(job, dist.DeviceMesh.from_group(dist.group.WORLD, job.device.type))


@placed(
    Placement("stand-in-mixed-4", "aaaa", route="host", gpus="0011"),
    Placement("cuda-shared-4", "aaaa", route="shared"),
    Placement("cuda-nccl-4", "aaaa", route="nccl"),
)
def test_a_two_dimensional_mesh(placement):
    def body(job):
        job.init(device_id=job.device)  # With a device, the mesh splits groups.
        mesh = init_device_mesh(job.device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
        for group in mesh.get_all_groups():
            job.check_group(group)
        check_fsdp(job, mesh)

    run_fresh(placement, body)


@on_every_route
def test_a_group_with_a_device_id_can_be_split(placement):
    def body(job):
        # torch 2.11 splits only by "cuda".
        backend = ",".join(f"{device}:myext" for device in sorted({"cpu", "cuda", job.device.type}))
        job.init(backend=backend if torch.__version__ < "2.12" else "myext", device_id=job.device)
        assert torch_ext.group_info().gpu_route == placement.route
        job.check_group(dist.split_group(split_ranks=[[0], list(range(1, job.size))]))
        for group in (dist.split_group(split_ranks=[[1]]), dist.new_group([1])):
            if job.rank == 1:
                job.check_group(group)
        job.check_group()

    run_fresh(placement, body)


class GatheredLinear(nn.Linear):
    def forward(self, x):
        own = super().forward(x)
        dist.all_reduce(own)
        whole = own.new_empty(dist.get_world_size() * own.shape[0], own.shape[1])
        all_gather_single(whole, own)
        return whole


def gathered_linear(job):
    torch.manual_seed(0)
    return GatheredLinear(6, 2, bias=False).to(job.device, torch.float64).requires_grad_(False)


@needs_torchscript
@placed(SHARED, NCCL, CUDA_SHARED, CUDA_NCCL)
@on_every_rank
def test_a_traced_model_communicates_again(job):
    model = gathered_linear(job)
    example, inputs = torch.randn(2, job.size, 3, 6, dtype=torch.float64).to(job.device)
    traced = torch.jit.trace(model, example[job.rank], check_trace=False)
    expected = (inputs.sum(0) @ model.weight.T).repeat(job.size, 1)
    torch.testing.assert_close(traced(inputs[job.rank]), expected)


@needs_torchscript
@placed(SHARED, NCCL, CUDA_SHARED, CUDA_NCCL)
@on_every_rank
def test_fvcore_counts_a_model_that_communicates(job):
    from fvcore.nn import FlopCountAnalysis

    inputs = torch.ones(3, 6, dtype=torch.float64, device=job.device)
    assert FlopCountAnalysis(gathered_linear(job), inputs).by_operator()["linear"] == 3 * 6 * 2
    job.check_group()
