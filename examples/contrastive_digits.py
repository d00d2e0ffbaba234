"""Trains a small CLIP-style model with DDP on two ranks: once on gloo, once on myext.

One tower embeds a handwritten digit and the other its label. Each rank embeds half of a batch and gathers the
other half's features, so that every image is contrasted with the whole batch. Only the backend's name differs
between the two runs.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import torch_ext

RANKS = 2
BATCH = 128
TRAINING_IMAGES = 11 * BATCH
TEMPERATURE = 0.1
BACKENDS = ("gloo", "myext")


def gather(features: Tensor) -> Tensor:
    """Concatenates all ranks' features. Gradients flow through this rank's own."""
    parts = [torch.empty_like(features) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, features.detach())
    parts[dist.get_rank()] = features
    return torch.cat(parts)


class DigitClip(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image_tower = nn.Sequential(
            nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 32)
        )
        self.label_tower = nn.Embedding(10, 32)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """Scores every image of the global batch against every label of it."""
        image_features = gather(F.normalize(self.image_tower(images)))
        label_features = gather(F.normalize(self.label_tower(labels)))
        return image_features @ label_features.T / TEMPERATURE

    @torch.no_grad()
    def accuracy(self, images: Tensor, labels: Tensor) -> float:
        scores = self.image_tower(images) @ F.normalize(self.label_tower.weight).T
        return (scores.argmax(dim=1) == labels).float().mean().item()


def contrastive_loss(scores: Tensor, labels: Tensor) -> Tensor:
    matches = F.normalize((labels[:, None] == labels).float(), p=1)
    return (F.cross_entropy(scores, matches) + F.cross_entropy(scores.T, matches)) / 2


def digits() -> tuple[Tensor, Tensor]:
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]


def train(epochs: int) -> dict[str, Any]:
    """Trains on the default process group, and returns the weights, test accuracy and median step time."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    images, labels = digits()
    torch.manual_seed(0)
    model = DigitClip()
    parallel_model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    step_seconds = []
    for epoch in range(1, epochs + 1):
        for batch in torch.randperm(TRAINING_IMAGES).split(BATCH):
            own = batch.chunk(ranks)[rank]
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = contrastive_loss(parallel_model(images[own], labels[own]), labels[batch])
            (loss * ranks).backward()  # Each rank holds a share of the gradient, and DDP averages them.
            optimizer.step()
            step_seconds.append(time.perf_counter() - start)
        accuracy = model.accuracy(images[TRAINING_IMAGES:], labels[TRAINING_IMAGES:])
        if rank == 0:
            progress = f"epoch {epoch:2}/{epochs}  loss {loss.item():.3f}  test accuracy {accuracy:.1%}"
            print(f"{dist.get_backend():5}  {progress}", flush=True)
    return {"weights": model.state_dict(), "accuracy": accuracy, "step": statistics.median(step_seconds)}


def run_rank(rank: int, epochs: int, folder: Path) -> None:
    torch.set_num_threads(1)
    for backend in BACKENDS:
        dist.init_process_group(backend, f"file://{folder}/{backend}.store", rank=rank, world_size=RANKS)
        outcome = train(epochs)
        dist.destroy_process_group()
        if rank == 0:
            torch.save(outcome, folder / f"{backend}.pt")


def compare(gloo: dict[str, Any], myext: dict[str, Any]) -> None:
    print("\nbackend  test accuracy  step time")
    for backend, outcome in zip(BACKENDS, (gloo, myext), strict=True):
        print(f"{backend:7}  {outcome['accuracy']:13.1%}  {outcome['step'] * 1e3:6.2f} ms")
    print(f"A step on myext is {gloo['step'] / myext['step']:.1f} times as fast as on gloo.")
    try:
        torch.testing.assert_close(myext["weights"], gloo["weights"])
    except AssertionError as mismatch:
        sys.exit(f"The weights differ from gloo's by more than rounding:\n{mismatch}")
    print("The weights match gloo's within rounding.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10, help="passes over the training set (default: 10)")
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, args=(epochs, Path(folder)), nprocs=RANKS)
        compare(*(torch.load(Path(folder, f"{backend}.pt")) for backend in BACKENDS))

    print("\nWhat one rank computes and communicates in a forward pass, counted in a single process:")
    inputs = tuple(data[: BATCH // RANKS] for data in digits())
    print(torch_ext.analyze(DigitClip(), inputs, world_size=RANKS))


if __name__ == "__main__":
    main()
