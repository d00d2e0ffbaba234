"""``python -m torch_ext bench``: myext beside its peers and two limits, interleaved in one run."""

import argparse
import os

from torch_ext._cli.bench.flags import add_arguments, make_plan, under_torchrun

__all__ = ["add_arguments", "main"]


def main(arguments: argparse.Namespace) -> int:
    from torch_ext._cli.bench import counting, launch, rank

    if arguments.counting:
        return counting.main(arguments)
    plan = make_plan(arguments)
    if not under_torchrun():
        return launch.run_ranks(plan)
    rank.run(plan, int(os.environ["RANK"]))
    return 0
