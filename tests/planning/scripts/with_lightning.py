"""A training script for torchrun and Lightning. Its argument is "ddp" or "fsdp"."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))

    def configure_model(self):
        if sys.argv[1] == "fsdp":
            for module in (self.layers[0], self.layers):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


data = TensorDataset(torch.randn(32, 32), torch.randint(16, (32,)))
trainer = lightning.Trainer(
    devices=2,
    strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    if sys.argv[1] == "fsdp"
    else "ddp",
    max_epochs=1,
    log_every_n_steps=1,
    callbacks=[ModelCheckpoint("checkpoint", every_n_train_steps=1, save_last=True)],
)
trainer.fit(Classifier(), DataLoader(data, 4, shuffle=True), DataLoader(data, 4))
