import lightning
import torch
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(10, 10)

    def training_step(self, rows):
        self.log("positives", (rows > 0).sum(), on_epoch=True, sync_dist=True)
        self.log("rank", self.global_rank, on_epoch=True, sync_dist=True)
        return torch.nn.functional.mse_loss(self.layer(rows), rows)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
model = Autoencoder()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False)
trainer.fit(model, DataLoader(torch.randn(50, 10), batch_size=4))
result = {"weights": model.state_dict(), "metrics": dict(trainer.callback_metrics)}
