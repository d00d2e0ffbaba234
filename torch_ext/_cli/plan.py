"""``python -m torch_ext plan SCRIPT --world-size N``: exits with 1 on a problem, and 2 on an error."""

import argparse
import itertools
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from torch_ext._cli.usage import UsageError, why_unwritable

_HARDWARE = {
    "flops": ("FLOP/S", "one device's peak, as in 989e12"),
    "bandwidth": ("BYTES/S", "of one rank inside a host"),
    "latency": ("SECONDS", "inside a host"),
    "network_bandwidth": ("BYTES/S", "of one rank between hosts"),
    "network_latency": ("SECONDS", "between hosts"),
    "efficiency": ("SHARE", "of the peak that matrix products reach (default: 1)"),
    "memory_bandwidth": ("BYTES/S", "of one device (default: ops without FLOPs take no time)"),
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


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt])(i?)b\s*", text, re.IGNORECASE)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GiB or 24GB")
    number, prefix, is_binary = match.groups()
    if not (size := int(float(number) * (1024 if is_binary else 1000) ** ("kmgt".index(prefix.lower()) + 1))):
        raise argparse.ArgumentTypeError("the size must be more than 0")
    return size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program",
        metavar="SCRIPT | FILE:FUNCTION",
        help="the file that goes to torchrun, or a function that builds one rank and returns its step",
    )
    parser.epilog = "The script's own arguments follow a --."
    parser.add_argument("--world-size", type=int, required=True, metavar="N")
    parser.add_argument(
        "--ranks", type=_ranks, default="all", help="to cost and check, as in 0 or 0,8-15 (default: all)"
    )
    parser.add_argument("--warmup", type=int, default=2, metavar="N", help="steps before the measured one")
    parser.add_argument("--ranks-per-host", type=int, metavar="N", help="sets the local ranks (default: 8)")
    parser.add_argument(
        "--memory", type=_size, metavar="SIZE", help="that each rank must fit in, as in 80GiB"
    )
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the plan there")
    model = parser.add_argument_group("time model", "needs --flops, --bandwidth and --latency")
    for name, (metavar, summary) in _HARDWARE.items():
        model.add_argument(f"--{name.replace('_', '-')}", type=float, metavar=metavar, help=summary)
    model.add_argument("--no-streams", action="store_true", help="streams do not overlap, as on a CPU")
    model.add_argument("--trace", type=Path, metavar="PATH", help="write the step there, for Perfetto")


def _hardware(arguments: argparse.Namespace) -> Any:
    from torch_ext._costs.plan.timing import Hardware

    given = {name: value for name in _HARDWARE if (value := getattr(arguments, name)) is not None}
    if not (given or arguments.trace or arguments.no_streams):
        return None
    if missing := [f"--{name}" for name in ("flops", "bandwidth", "latency") if name not in given]:
        raise UsageError(f"the time model also needs {', '.join(missing)}")
    spans_hosts = (arguments.ranks_per_host or arguments.world_size) < arguments.world_size
    if spans_hosts or "network_bandwidth" in given:
        given["ranks_per_host"] = arguments.ranks_per_host
    try:
        return Hardware(**given, streams=not arguments.no_streams)
    except ValueError as error:
        raise UsageError(str(error).removeprefix("myext: ")) from None


def _program(target: str, arguments: list[str]) -> Any:
    from torch_ext._costs.plan.programs import FunctionInFile, Script

    if Path(target).is_file():
        return Script(target, arguments)
    file, _, name = target.rpartition(":")
    if not Path(file).is_file():
        raise UsageError(f"there is no file {file or target!r}")
    return FunctionInFile(file, name, arguments)


def _cannot_write(path: Path, cause: str | None) -> int:
    print(f"myext: cannot write {str(path)!r}: {cause}", file=sys.stderr)
    return 2


def _show_progress(finished: int, total: int) -> None:
    """One line that changes on a terminal, and about ten in a log."""
    line = f"planned {finished} of {total} ranks"
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" * (finished == total), file=sys.stderr, flush=True)
    elif finished == total or finished % max(1, total // 10) == 0:
        print(line, file=sys.stderr, flush=True)


def main(arguments: argparse.Namespace) -> int:
    from torch_ext._costs.plan.planner import run_plan
    from torch_ext._costs.plan.programs import NoSuchFunction

    size, ranks, per_host = arguments.world_size, arguments.ranks, arguments.ranks_per_host
    if size < 1 or arguments.warmup < 0 or (per_host is not None and per_host < 1):
        raise UsageError("--world-size and --ranks-per-host must be at least 1, and --warmup at least 0")
    if ranks != "all":
        if (highest := max(each[-1] for each in ranks)) >= size:
            raise UsageError(f"--ranks names rank {highest}, but the job has {size} ranks")
        ranks = itertools.chain(*ranks)
    hardware, program = _hardware(arguments), _program(arguments.program, arguments.passed_on)
    for path in filter(None, (arguments.json, arguments.trace)):
        if cause := why_unwritable(path):
            return _cannot_write(path, cause)

    try:
        result = run_plan(program, size, ranks, arguments.warmup, per_host, arguments.memory, _show_progress)
    except NoSuchFunction as error:
        raise UsageError(str(error)) from None
    except (Exception, SystemExit) as error:  # A function that exits with 0 has not been checked.
        _show(error)
        return 2
    print(result)
    outputs = {arguments.json: result.to_json() + "\n"} if arguments.json else {}
    if hardware and result.problems:
        print("\nThis step would never end, so it has no estimate and no trace.")
    elif hardware:
        estimate = result.estimate(hardware)
        print(f"\n{estimate}")
        outputs |= {arguments.trace: estimate.to_chrome_trace()} if arguments.trace else {}
    for path, text in outputs.items():
        try:
            path.write_text(text)
        except OSError as error:
            return _cannot_write(path, error.strerror)
    return 1 if result.problems or result.ranks_that_do_not_fit() else 0


def _show(error: BaseException) -> None:
    """A rank's error has the rank's traceback as its cause, and ours would only bury that."""
    if notes := getattr(error, "__notes__", None):
        print(str(error.__cause__).strip(), notes[-1], sep="\n", file=sys.stderr)
    else:
        print("".join(traceback.format_exception_only(error)).strip(), file=sys.stderr)
