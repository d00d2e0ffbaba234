"""Small versions of the models that people trace and count. None knows about torch_ext."""

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_nn
import torch.nn.functional as F
from torch import nn


@torch.no_grad()
def gather_batches(x):
    parts = [torch.ones_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts)


class GatheredLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(10, 1)

    def forward(self, x):
        return gather_batches(self.linear(x))


class MoCo(nn.Module):
    """Queries against a queue of every rank's past keys, which come from a momentum encoder."""

    def __init__(self, queue_length=24):
        super().__init__()
        self.query = nn.Linear(4, 8, bias=False)
        self.key = nn.Linear(4, 8, bias=False).requires_grad_(False)
        self.register_buffer("queue", torch.randn(queue_length, 8))

    def forward(self, x):
        with torch.no_grad():
            self.key.weight.lerp_(self.query.weight.detach(), 0.1)
            order = torch.arange(x.shape[0] * dist.get_world_size()).flip(0)
            dist.broadcast(order, src=0)
            keys = self.key(gather_batches(x)[order].chunk(dist.get_world_size())[dist.get_rank()])
        logits = self.query(x) @ self.queue.clone().T
        self.queue.copy_(torch.cat([gather_batches(keys), self.queue])[: len(self.queue)])
        return logits


class ClipLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Linear(4, 8, bias=False), nn.Linear(4, 8, bias=False)

    def forward(self, x):
        images = F.normalize(self.image(x))
        texts = torch.cat(dist_nn.all_gather(F.normalize(self.text(x.cos())), group=dist.group.WORLD))
        labels = torch.arange(x.shape[0], device=x.device) + dist.get_rank() * x.shape[0]
        return F.cross_entropy(images @ texts.T, labels)


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return SumOverRanks.apply(gradient)


class SyncNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 8)
        self.register_buffer("running_mean", torch.zeros(8))

    def forward(self, x):
        y = self.linear(x)
        count = torch.tensor([6.0])
        dist.all_reduce(count)
        mean, square = SumOverRanks.apply(torch.stack([y.sum(0), y.square().sum(0)])) / count
        self.running_mean.lerp_(mean.detach(), 0.1)
        return (y - mean) * (square - mean.square() + 1e-3).rsqrt()


class ColumnLinear(torch.autograd.Function):
    """The matmul is inside the Function, as in Megatron, where plain fvcore cannot see it."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        x_gradient = gradient @ weight
        dist.all_reduce(x_gradient)
        return x_gradient, gradient.T @ x


class ReduceInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class ColumnParallel(nn.Linear):
    def forward(self, x):
        return ColumnLinear.apply(x, self.weight)


class RowParallel(nn.Linear):
    def forward(self, x):
        return ReduceInPlace.apply(F.linear(x, self.weight))


class ParallelMLP(nn.Module):
    def __init__(self, width=4, shard=8):
        super().__init__()
        self.up, self.down = ColumnParallel(width, shard, bias=False), RowParallel(shard, width, bias=False)

    def forward(self, x):
        return self.down(self.up(x).relu())


MODELS = [MoCo, ClipLoss, SyncNorm, ParallelMLP]
