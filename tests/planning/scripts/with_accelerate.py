"""A training script for torchrun and Accelerate. Its argument is "ddp" or "fsdp"."""

import sys

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
plugin = None
if sys.argv[1] == "fsdp":
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="size_based_wrap", min_num_params=999
    )
accelerator = Accelerator(fsdp_plugin=plugin, gradient_accumulation_steps=2, mixed_precision="bf16")
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(TensorDataset(torch.randn(64, 32), torch.randint(16, (64,))), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for inputs, targets in loader:
    with accelerator.accumulate(model):
        loss = nn.functional.cross_entropy(model(inputs), targets)
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"loss {accelerator.gather(loss.detach()).mean().item():.3f}")
    accelerator.save_state("checkpoint")
