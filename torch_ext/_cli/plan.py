"""``python -m torch_ext plan FILE:FUNCTION --world-size N``: exits with 1 on a problem, and 2 on an error."""

import argparse
import importlib.machinery
import itertools
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_ext._cli.bench import UsageError

_HARDWARE: dict[str, tuple[type, str, str]] = {
    "flops": (float, "FLOP/S", "one device's peak, as in 989e12"),
    "bandwidth": (float, "BYTES/S", "of one rank inside a host"),
    "latency": (float, "SECONDS", "inside a host"),
    "ranks_per_host": (int, "N", "default: all ranks share a host"),
    "network_bandwidth": (float, "BYTES/S", "of one rank between hosts"),
    "network_latency": (float, "SECONDS", "between hosts"),
    "efficiency": (float, "SHARE", "of the peak that matrix products reach (default: 1)"),
    "memory_bandwidth": (float, "BYTES/S", "of one device (default: ops without FLOPs take no time)"),
}


def _ranks(text: str) -> str | list[range]:
    if text.strip().lower() == "all":
        return "all"
    try:
        ends = [[int(end) for end in part.split("-", 1)] for part in text.split(",")]
    except ValueError:
        ends = []
    if not ends or any(each[0] > each[-1] for each in ends):
        raise argparse.ArgumentTypeError(f'{text!r} is not "all" or a list such as 0,8-15')
    return [range(each[0], each[-1] + 1) for each in ends]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "setup", metavar="FILE:FUNCTION", help="builds one rank, and returns its step function"
    )
    parser.add_argument("--world-size", type=int, required=True, metavar="N")
    parser.add_argument(
        "--ranks", type=_ranks, default="all", help="to cost and check, as in 0 or 0,8-15 (default: all)"
    )
    parser.add_argument("--warmup", type=int, default=2, metavar="N", help="steps before the measured one")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the plan there")
    model = parser.add_argument_group("time model", "needs --flops, --bandwidth and --latency")
    for name, (kind, metavar, summary) in _HARDWARE.items():
        model.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=summary)
    model.add_argument("--no-streams", action="store_true", help="streams do not overlap, as on a CPU")
    model.add_argument("--trace", type=Path, metavar="PATH", help="write the step there, for Perfetto")


def _hardware(arguments: argparse.Namespace) -> Any:
    from torch_ext._costs.plan.timing import Hardware

    given = {name: value for name in _HARDWARE if (value := getattr(arguments, name)) is not None}
    if not (given or arguments.trace or arguments.no_streams):
        return None
    if missing := [f"--{name}" for name in ("flops", "bandwidth", "latency") if name not in given]:
        raise UsageError(f"the time model also needs {', '.join(missing)}")
    try:
        return Hardware(**given, streams=not arguments.no_streams)
    except ValueError as error:
        raise UsageError(str(error).removeprefix("myext: ")) from None


def _load(target: str) -> Callable[[], Any]:
    file, _, name = target.rpartition(":")
    if not file or not name:
        raise UsageError(f"{target!r} is not FILE:FUNCTION, as in train.py:setup")
    if not Path(file).is_file():
        raise UsageError(f"there is no file {file!r}")
    sys.path.insert(0, str(Path(file).resolve().parent))  # As when Python runs it.
    sys.argv = [file]
    # In sys.modules, so that objects of its classes can be pickled.
    loader = importlib.machinery.SourceFileLoader("__planned__", file)
    module = sys.modules[loader.name] = types.ModuleType(loader.name)
    module.__file__ = file
    loader.exec_module(module)
    if not callable(setup := getattr(module, name, None)):
        raise UsageError(f"{file} has no function {name!r}")
    return setup


def _show_progress(finished: int, total: int) -> None:
    """One line that changes on a terminal, and about ten in a log."""
    if sys.stderr.isatty():
        print(
            f"\rplanned {finished} of {total} ranks",
            end="\n" * (finished == total),
            file=sys.stderr,
            flush=True,
        )
    elif finished == total or finished % max(1, total // 10) == 0:
        print(f"planned {finished} of {total} ranks", file=sys.stderr, flush=True)


def main(arguments: argparse.Namespace) -> int:
    from torch_ext._costs.plan.planner import plan

    hardware, size, ranks = _hardware(arguments), arguments.world_size, arguments.ranks
    if size < 1 or arguments.warmup < 0:
        raise UsageError("--world-size must be at least 1, and --warmup at least 0")
    if ranks != "all":
        if (highest := max(each[-1] for each in ranks)) >= size:
            raise UsageError(f"--ranks names rank {highest}, but the job has {size} ranks")
        ranks = itertools.chain(*ranks)
    for path in filter(None, (arguments.json, arguments.trace)):
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"cannot write a file at {str(path)!r}")

    try:
        result = plan(_load(arguments.setup), size, ranks, warmup=arguments.warmup, progress=_show_progress)
    except UsageError:
        raise
    except (Exception, SystemExit):  # A program that exits with 0 has not been checked.
        traceback.print_exc()
        return 2
    print(result)
    if arguments.json:
        arguments.json.write_text(result.to_json() + "\n")
    if hardware and result.problems:
        print("\nThis step would never end, so it has no estimate and no trace.")
    elif hardware:
        estimate = result.estimate(hardware)
        print(f"\n{estimate}")
        if arguments.trace:
            arguments.trace.write_text(estimate.to_chrome_trace())
    return 1 if result.problems else 0
