"""Trains a digit classifier with DDP, and goes on when ranks die.

    torchrun --nproc-per-node 4 -m torch_ext survive examples/surviving_digits.py --kill 2

Without --kill, `kill -9` any of the process ids that it prints. The survivors share the whole batch among
them, so the result is that of an undisturbed run, but for rounding.
"""

import argparse
import hashlib
import os
import signal

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import torch_ext

BATCH = 120
TRAINING_IMAGES = 1400


class Training:
    """All that a rank needs to go on. It refers to no process group, so it outlives them."""

    def __init__(self) -> None:
        images, labels = load_digits(return_X_y=True)
        torch.manual_seed(0)
        order = torch.randperm(len(labels))
        self.images = torch.tensor(images / 16, dtype=torch.float32)[order]
        self.labels = torch.tensor(labels)[order]
        self.module = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.optimizer = torch.optim.SGD(self.module.parameters(), lr=0.1, momentum=0.9)
        self.steps_done = 0

    def step(self, model: DistributedDataParallel) -> None:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        batch = torch.randperm(TRAINING_IMAGES, generator=torch.Generator().manual_seed(self.steps_done))
        own = batch[:BATCH].tensor_split(ranks)[rank]
        self.optimizer.zero_grad()  # A failed backward pass leaves anything in the gradients.
        loss = F.cross_entropy(model(self.images[own]), self.labels[own], reduction="sum")
        (loss * ranks / BATCH).backward()  # DDP averages over the ranks.
        self.optimizer.step()
        self.steps_done += 1

    def run(self, steps: int, fatal_step: int | None = None) -> None:
        while True:
            try:
                # The last all_reduce may have succeeded on some ranks only, which are then one step ahead.
                self.steps_done = torch_ext.catch_up(self.steps_done, self.module, self.optimizer)
                model = DistributedDataParallel(self.module, init_sync=False)
                while self.steps_done < steps:
                    if self.steps_done == fatal_step:
                        os.kill(os.getpid(), signal.SIGKILL)
                    self.step(model)
                dist.barrier()  # Nobody leaves while another may still need to catch up.
                return
            except RuntimeError:
                if not torch_ext.group_info().lost_ranks:
                    raise
                members = torch_ext.shrink()
                if dist.get_rank() == 0:
                    say(f"ranks {members} go on after step {self.steps_done}")

    @torch.no_grad()
    def accuracy(self) -> float:
        scores: Tensor = self.module(self.images[TRAINING_IMAGES:])
        return (scores.argmax(dim=1) == self.labels[TRAINING_IMAGES:]).float().mean().item()

    def fingerprint(self) -> str:
        weights = nn.utils.parameters_to_vector(self.module.parameters())
        return hashlib.sha256(weights.detach().numpy().tobytes()).hexdigest()[:16]


def say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # In one write, or the ranks' lines would mix.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=600, help="how long to train (default: 600)")
    parser.add_argument("--kill", type=int, metavar="RANK", help="send this rank SIGKILL half way")
    options = parser.parse_args()

    training = Training()
    dist.init_process_group("myext")
    rank = dist.get_rank()
    say(f"rank {rank} is process {os.getpid()}")
    training.run(options.steps, fatal_step=options.steps // 2 if rank == options.kill else None)
    say(f"rank {rank}: test accuracy {training.accuracy():.1%}, weights {training.fingerprint()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
