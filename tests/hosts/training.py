"""Trains a small model. Under torchrun each rank takes its share of the batch, and saves what it learned."""

import os
import sys

import torch
import torch.distributed as dist

import torch_ext


def train(share=slice(None), wrap=lambda model: model):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        # The hidden layers' gradients are large enough to be pipelined.
        layers = [
            torch.nn.Linear(16, 1024),
            torch.nn.Tanh(),
            torch.nn.Linear(1024, 512),
            torch.nn.Linear(512, 1),
        ]
        model = torch.nn.Sequential(*layers).double()
        batches = torch.randn(5, 12, 16, dtype=torch.double)
    wrapped = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches[:, share]:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(wrapped(batch), batch.sum(1, keepdim=True)).backward()
        optimizer.step()
    return model.state_dict()


if __name__ == "__main__":
    dist.init_process_group("myext")
    rank = dist.get_rank()
    weights = train(slice(rank, None, dist.get_world_size()), torch.nn.parallel.DistributedDataParallel)
    hosts = [host.ranks for host in torch_ext.group_info().hosts]
    torch.save((hosts, weights), os.path.join(sys.argv[1], f"{rank}.pt"))
    dist.destroy_process_group()
