"""Sets up each case for the peers that can run it, and checks their results before any is timed."""

import copy
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from torch_ext._cli.bench.buffers import Buffers
from torch_ext._cli.bench.peers import Call, NoopPeer, Peer, TorchPeer
from torch_ext._cli.bench.plan import LIMITS, SIZED_OPS, Case
from torch_ext._cli.bench.timing import Trial


class WrongResult(RuntimeError):
    def __init__(self, peer: str, case: Case) -> None:
        super().__init__(f"{peer} gave a wrong result for {case} on rank {dist.get_rank()}")


@dataclass(frozen=True)
class Workload:
    trials: dict[str, Trial]
    bus_bytes: float | None = None


@dataclass(frozen=True)
class _Mlp:
    layers: int
    width: int
    batch: int
    bucket_mib: int


_MODELS = {
    "ddp_communication": _Mlp(layers=6, width=2048, batch=8, bucket_mib=25),  # 25 million parameters.
    # Small buckets, so that their all_reduces compete with the backward pass for cores.
    "ddp_compute": _Mlp(layers=8, width=512, batch=1024, bucket_mib=1),
}


def prepare(case: Case, peers: dict[str, Peer], device: torch.device) -> Workload:
    if case.op in SIZED_OPS:
        return _collective(case, peers, device)
    if case.op in _MODELS:
        return _ddp_step(case, peers, device)
    trials = {}
    for name, peer in peers.items():
        clean_ups: list[Call] = []
        call = peer.barrier(case.mode == "async") if case.op == "barrier" else peer.new_group(clean_ups)
        if call:
            trials[name] = Trial(call, peer.align, clean_ups=clean_ups)
    return Workload(trials)


def _collective(case: Case, peers: dict[str, Peer], device: torch.device) -> Workload:
    buffers = Buffers(case, dist.get_rank(), dist.get_world_size(), device)
    trials = {}
    for name, peer in peers.items():
        call = peer.collective(buffers, case.mode == "async")
        if not call:
            continue
        if name not in LIMITS:
            buffers.fill_for_check()
            call()
            if not buffers.is_correct():
                raise WrongResult(name, case)
        # Ping-pong is reported one way, as half a round trip.
        transfers = 2 if case.op == "ping_pong" and name != "copy" else 1
        trials[name] = Trial(call, peer.align, transfers)
    buffers.fill_for_timing()
    return Workload(trials, buffers.bus_bytes())


def _ddp_step(case: Case, peers: dict[str, Peer], device: torch.device) -> Workload:
    shape = _MODELS[case.op]
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(shape.width, shape.width), nn.ReLU()) for _ in range(shape.layers)]
    reference = nn.Sequential(*blocks).to(device)
    torch.manual_seed(1 + dist.get_rank())
    batch = torch.randn(shape.batch, shape.width, device=device)

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()

    def stepper(model: nn.Module) -> Call:
        # A rate of zero does the same work, and keeps the values, and so the timing, the same in every step.
        return partial(step, model, torch.optim.SGD(model.parameters(), lr=0.0))

    stepper(reference)()
    expected = _gradients(reference) / dist.get_world_size()
    dist.all_reduce(expected)
    reference.zero_grad()

    trials = {}
    for name, peer in peers.items():
        if not isinstance(peer, TorchPeer):
            continue
        # DDP's set-up needs a group that answers, so the do-nothing limit skips the reductions with a hook.
        group = None if isinstance(peer, NoopPeer) else peer.group
        model = DistributedDataParallel(
            copy.deepcopy(reference), process_group=group, bucket_cap_mb=shape.bucket_mib
        )
        if isinstance(peer, NoopPeer):
            model.register_comm_hook(None, noop_hook)
        trials[name] = Trial(stepper(model), peer.align)
        for _ in range(2):  # DDP rebuilds its buckets in the second step.
            trials[name].call()
        if name not in LIMITS and not (_gradients(model) - expected).norm() <= 1e-4 * expected.norm():
            raise WrongResult(name, case)
    return Workload(trials)


def _gradients(model: nn.Module) -> torch.Tensor:
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
