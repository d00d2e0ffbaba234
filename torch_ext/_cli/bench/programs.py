"""Whole programs: steps of training under DDP and FSDP2, and a token of tensor-parallel decoding."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from torch_ext._cli.bench.peers import Call, CopyPeer, NoopPeer, TorchPeer


@dataclass(frozen=True)
class Step:
    call: Call
    result: Callable[[], torch.Tensor]  # Of the last call.


class Program(Protocol):
    expected: torch.Tensor  # With the default group's help, which is gloo's.
    tolerance: float

    def on(self, peer: TorchPeer) -> Step | None:
        """None for a limit that does not apply."""


class _Training:
    tolerance = 1e-4

    def __init__(self, model: nn.Sequential, batch_shape: tuple[int, ...], device: torch.device) -> None:
        self._model = model.to(device)
        torch.manual_seed(1 + dist.get_rank())
        self._batch = torch.randn(batch_shape, device=device)
        self._step(model).call()
        self._mean_gradients: list[Any] = [weight.grad for weight in model.parameters()]
        for gradient in self._mean_gradients:
            dist.all_reduce(gradient.div_(dist.get_world_size()))
        model.zero_grad()

    def _step(self, model: nn.Module, local: Callable[[Any], torch.Tensor] = lambda whole: whole) -> Step:
        # A rate of zero does the same work, and keeps the values, and so the timing, the same in every step.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

        def call() -> None:
            optimizer.zero_grad()
            model(self._batch).square().sum().backward()
            optimizer.step()

        return Step(call, lambda: _flatten(local(weight.grad) for weight in model.parameters()))


class _DdpStep(_Training):
    def __init__(self, device: torch.device, *, layers: int, width: int, batch: int, bucket_mib: int) -> None:
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(layers)]
        super().__init__(nn.Sequential(*blocks), (batch, width), device)
        self.expected = _flatten(self._mean_gradients)
        self._bucket_mib = bucket_mib

    def on(self, peer: TorchPeer) -> Step | None:
        if isinstance(peer, CopyPeer):
            return None
        # DDP's set-up needs a group that answers, so the do-nothing limit skips the reductions with a hook.
        group = None if isinstance(peer, NoopPeer) else peer.group
        model = DistributedDataParallel(
            copy.deepcopy(self._model), process_group=group, bucket_cap_mb=self._bucket_mib
        )
        if isinstance(peer, NoopPeer):
            model.register_comm_hook(None, noop_hook)
        return self._step(model)


class _Fsdp2Step(_Training):
    """Four layers of the original transformer's encoder, each a unit, on 256 tokens a rank."""

    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        layer = partial(nn.TransformerEncoderLayer, 512, 8, dropout=0.0, batch_first=True, norm_first=True)
        super().__init__(nn.Sequential(*(layer() for _ in range(4))), (2, 128, 512), device)
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self.expected = _flatten(
            shard for gradient in self._mean_gradients for shard in gradient.chunk(ranks)[rank : rank + 1]
        )

    def on(self, peer: TorchPeer) -> Step | None:
        if isinstance(peer, NoopPeer):
            return None  # It would compute on memory that nothing has written.
        model = copy.deepcopy(self._model)
        mesh = DeviceMesh.from_group(peer.group, self._batch.device.type)
        for unit in (*model, model):
            fully_shard(unit, mesh=mesh)
        return self._step(model, lambda gradient: gradient.to_local())


class _TensorParallelDecode:
    """The layers of GPT-2 medium in bfloat16, split as Megatron-LM does: two all_reduces of 2 KiB in each."""

    tolerance = 0.05
    _LAYERS, _HEADS, _HEAD_WIDTH, _CONTEXT = 24, 16, 64, 128

    def __init__(self, device: torch.device) -> None:
        def random(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(shape[-1] ** -0.5)

        width = self._HEADS * self._HEAD_WIDTH
        heads = max(1, self._HEADS // dist.get_world_size())
        share = heads * self._HEAD_WIDTH
        torch.manual_seed(0)
        self._token = random(1, width)
        torch.manual_seed(1 + dist.get_rank())
        shapes = [(3 * share, width), (width, share), (4 * share, width), (width, 4 * share)]
        cache_shape = (2, 1, heads, self._CONTEXT, self._HEAD_WIDTH)
        layer = [random(*shape) for shape in (cache_shape, *shapes)]
        self._layers = [[tensor.clone() for tensor in layer] for _ in range(self._LAYERS)]
        self.expected = self._decode(None)

    def on(self, peer: TorchPeer) -> Step:
        call = partial(self._decode, peer.group)
        return Step(call, call)

    @torch.no_grad()
    def _decode(self, group: dist.ProcessGroup | None) -> torch.Tensor:
        def add_sum(residual: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
            dist.all_reduce(part, group=group)
            return residual + part

        def norm_and_project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return functional.linear(functional.layer_norm(x, x.shape[-1:]), weight)

        x = self._token
        for cache, attention_in, attention_out, up, down in self._layers:
            projected = norm_and_project(x, attention_in).view(3, 1, -1, 1, self._HEAD_WIDTH)
            cache[..., -1:, :] = projected[1:]
            attended = functional.scaled_dot_product_attention(projected[0], cache[0], cache[1])
            x = add_sum(x, functional.linear(attended.reshape(1, -1), attention_out))
            x = add_sum(x, functional.linear(functional.gelu(norm_and_project(x, up)), down))
        return x.float()


def _flatten(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


BY_NAME: dict[str, Callable[[torch.device], Program]] = {
    "ddp_communication": partial(_DdpStep, layers=6, width=2048, batch=8, bucket_mib=25),  # 25M parameters.
    # Small buckets, so that their all_reduces compete with the backward pass for cores.
    "ddp_compute": partial(_DdpStep, layers=8, width=512, batch=1024, bucket_mib=1),
    "fsdp2_step": _Fsdp2Step,
    "tp_decode": _TensorParallelDecode,
}
