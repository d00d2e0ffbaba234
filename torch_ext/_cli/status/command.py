"""``python -m torch_ext status``: what this user's jobs are doing. It imports no torch."""

import argparse
import dataclasses
import io
import json
import resource
import sys
from collections.abc import Sequence

from torch_ext._cli.status import processes
from torch_ext._cli.status.examine import examine
from torch_ext._cli.status.finder import Finder, NoJob
from torch_ext._cli.status.model import FORMAT_VERSION
from torch_ext._cli.status.text import describe
from torch_ext._text import grouped, printable, spell

SUMMARY = "show what a stuck or slow job is waiting for"


def main(words: Sequence[str]) -> int:
    arguments = _parser().parse_args(words)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # One for each group.
    try:
        with Finder() as finder:
            found = (
                finder.jobs_of(arguments.pid) if arguments.pid else finder.jobs_among(processes.all_pids())
            )
            jobs = examine(found, arguments.dump)
    except NoJob as error:
        print(f"myext: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    problems = _gathered(finder.problems)
    for problem in problems:
        print(f"myext: {printable(problem)}", file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments.json:
        fields = {"jobs": [dataclasses.asdict(job) for job in jobs], "problems": problems}
        print(json.dumps({"format_version": FORMAT_VERSION, **fields}))
    elif jobs or not problems:
        print("\n\n".join(map(describe, jobs)) or "this user has no myext job on this host")
    return 1 if arguments.pid and not jobs else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m torch_ext status", description=SUMMARY, allow_abbrev=False
    )
    parser.add_argument(
        "pid",
        nargs="?",
        type=_pid,
        metavar="PID",
        help="a rank or its launcher (default: all of this user's jobs on this host)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument("--dump", action="store_true", help="also have each rank write its flight record")
    return parser


def _pid(typed: str) -> int:
    if not typed.strip().isdecimal() or not int(typed):
        raise argparse.ArgumentTypeError(f"{typed!r} is not a process id")
    return int(typed)


def _gathered(problems: dict[int, str]) -> list[str]:
    """One line for the processes that have the same problem."""
    pids_with = grouped((problem, pid) for pid, problem in problems.items())
    return [f"cannot look into {spell(pids, 'pid')}: {problem}" for problem, pids in pids_with.items()]
