"""Compares three layouts of a Llama of 7 billion parameters on 64 ranks, on one machine and with no GPU.

    python examples/llama_layouts.py
    python -m torch_ext plan examples/llama_layouts.py:fsdp --world-size 1024 --ranks 0

Every layout trains on one sequence per rank and step, in bfloat16 with float32 weights and AdamW.
"""

import functools
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_ext


@dataclass(frozen=True)
class Config:
    layers: int = 32
    width: int = 4096
    hidden: int = 11008
    head: int = 128
    vocabulary: int = 32000
    length: int = 4096
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"


LLAMA_7B = Config()
# Round figures for hosts of eight GPUs. Put in your own.
CLUSTER = torch_ext.Hardware(
    flops=1000e12,
    efficiency=0.6,
    memory_bandwidth=3e12,
    bandwidth=400e9,
    latency=3e-6,
    ranks_per_host=8,
    network_bandwidth=50e9,
    network_latency=10e-6,
)


def rotate(x):
    """Rotary position embedding of [batch, heads, length, head]."""
    length, half = x.size(-2), x.size(-1) // 2
    angles = torch.outer(
        torch.arange(length, device=x.device), 10000 ** -(torch.arange(half, device=x.device) / half)
    )
    cos, sin, (first, second) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.head = config.width, config.head
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, config.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(config.hidden, width, bias=False)

    def forward(self, x):
        y = self.attention_norm(x)
        q, k, v = (
            each(y).unflatten(-1, (-1, self.head)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        y = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        y = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def llama(config, stage=0, stages=1):
    """The whole model, or one stage of a pipeline."""
    layers = [Block(config) for _ in range(config.layers // stages)]
    if stage == 0:
        layers.insert(0, nn.Embedding(config.vocabulary, config.width))
    if stage == stages - 1:
        layers += [nn.RMSNorm(config.width), nn.Linear(config.width, config.vocabulary, bias=False)]
    return nn.Sequential(*layers)


def blocks_of(model):
    return [layer for layer in model if isinstance(layer, Block)]


def shard(model, mesh, config, **options):
    policy = MixedPrecisionPolicy(param_dtype=config.dtype, reduce_dtype=torch.float32)
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=mesh, mp_policy=policy, **options)
    return model


def split(model, mesh):
    styles = {name: ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    for block in blocks_of(model):
        parallelize_module(block, mesh, styles | {"out": RowwiseParallel(), "down": RowwiseParallel()})
    return model


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def training(model, config, sequences, forward_and_backward=None):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        tokens, targets = torch.randint(
            config.vocabulary, (2, sequences, config.length), device=config.device
        )
        if forward_and_backward:
            forward_and_backward(tokens, targets)
        else:
            loss_of(model(tokens), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def pipelined(schedule, stage):
    def forward_and_backward(tokens, targets):
        inputs = [tokens] if stage.is_first else []
        schedule.step(*inputs, target=targets if stage.is_last else None, return_outputs=False)

    return forward_and_backward


def fsdp(config=LLAMA_7B):
    mesh = init_device_mesh(config.device, (dist.get_world_size(),))
    return training(shard(llama(config), mesh, config), config, sequences=1)


def fsdp_and_tensor_parallel(config=LLAMA_7B, ways=8):
    mesh = init_device_mesh(config.device, (dist.get_world_size() // ways, ways), mesh_dim_names=("dp", "tp"))
    return training(shard(split(llama(config), mesh["tp"]), mesh["dp"], config), config, sequences=ways)


def fsdp_and_pipeline(config=LLAMA_7B, stages=4):
    mesh = init_device_mesh(
        config.device, (stages, dist.get_world_size() // stages), mesh_dim_names=("pp", "dp")
    )
    index = mesh["pp"].get_local_rank()
    model = shard(llama(config, index, stages), mesh["dp"], config, reshard_after_forward=False)
    stage = PipelineStage(model, index, stages, torch.device(config.device), group=mesh["pp"].get_group())
    schedule = Schedule1F1B(stage, n_microbatches=stages, loss_fn=loss_of)
    return training(model, config, stages, pipelined(schedule, stage))


def main(config=LLAMA_7B):
    print(f"{'layout':26}{'peak':>10}{'sent':>10}{'step':>10}{'exposed':>10}{'idle':>10}{'MFU':>6}")
    # Ranks 0, 16, 32 and 48 are the stages of one pipeline. In the other layouts all ranks are alike.
    for layout, ranks in ((fsdp, [0]), (fsdp_and_tensor_parallel, [0]), (fsdp_and_pipeline, [0, 16, 32, 48])):
        plan = torch_ext.plan(functools.partial(layout, config), world_size=64, ranks=ranks)
        peak = max(rank.peak_bytes for rank in plan.ranks)
        sent = max(sum(call.ring_bytes for call in rank.collectives) for rank in plan.ranks)
        model = plan.estimate(CLUSTER)
        sizes = "".join(f"{size / 2**30:6.1f} GiB" for size in (peak, sent))
        times = (model.step_seconds, model.exposed_communication_seconds, model.idle_seconds)
        print(f"{layout.__name__:26}{sizes}{''.join(f'{1000 * t:7.0f} ms' for t in times)}{model.mfu:6.0%}")
    print("Times and MFU are a model, not a measurement.")


if __name__ == "__main__":
    main()
