"""Exports a tensor-parallel MLP and a two-stage pipeline for both ranks from one process, then runs them.

python examples/export_ranks.py export FOLDER
torchrun --nproc-per-node 2 examples/export_ranks.py run FOLDER
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import torch_ext

WORLD_SIZE, WIDTH, HIDDEN = 2, 8, 32


class ParallelMlp(nn.Module):
    """Each rank has a share of the hidden units."""

    def __init__(self) -> None:
        super().__init__()
        share = HIDDEN // dist.get_world_size()
        self.up, self.down = nn.Linear(WIDTH, share), nn.Linear(share, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.down(self.up(x).relu())
        dist.all_reduce(y)
        return x + y


class PipelineStage(nn.Module):
    """Rank 0 runs the first layer, and rank 1 the second."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if dist.get_rank() == 0:
            hidden = self.layer(x).relu()
            dist.send(hidden, dst=1)
            return hidden
        hidden = torch.empty_like(x)
        dist.recv(hidden, src=0)
        return self.layer(hidden)


def models() -> dict[str, nn.Module]:
    torch.manual_seed(dist.get_rank())  # Stands in for loading this rank's weights.
    return {"mlp": ParallelMlp(), "pipeline": PipelineStage()}


def export(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    any_batch = {"x": {0: torch.export.Dim("batch")}}
    for rank in range(WORLD_SIZE):
        with torch_ext.dry_run(WORLD_SIZE, rank):
            for name, model in models().items():
                program = torch.export.export(model, (torch.zeros(4, WIDTH),), dynamic_shapes=any_batch)
                torch.export.save(program, folder / f"{name}-{rank}.pt2")


def run(folder: Path) -> None:
    torch_ext.ensure_process_group()
    rank, x = dist.get_rank(), torch.linspace(-1, 1, 5 * WIDTH).view(5, WIDTH)
    for name, model in models().items():
        program = torch.export.load(folder / f"{name}-{rank}.pt2").module()
        print(f"rank {rank}: the {name} gives eager's result: {torch.equal(program(x), model(x))}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["export", "run"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    {"export": export, "run": run}[arguments.step](arguments.folder)
