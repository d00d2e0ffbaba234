"""The command line: ``python -m torch_ext``."""

import argparse
import sys

from torch_ext._backend.build.compiler import BuildError
from torch_ext._backend.build.loader import build_in_use
from torch_ext._backend.register import register
from torch_ext._cli import bench, plan, survive
from torch_ext._cli.status import command as status
from torch_ext._cli.usage import UsageError


def _build(arguments: argparse.Namespace) -> int:
    build = build_in_use()
    print(f"myext: the C++ module is ready ({build.kind}): {build.path}")
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from torch_ext._cli.doctor import main as examine

    return examine()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_ext", description="Tools of the myext backend.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    parsers = {}
    for name, run, summary in (
        ("build", _build, "compile the C++ module now, rather than at first use"),
        ("bench", bench.main, "time myext beside gloo and Open MPI"),
        ("doctor", _doctor, "check this installation, alone or under torchrun"),
        ("survive", survive.main, "run a script under torchrun so that a rank's death does not end the job"),
        ("plan", plan.main, "cost and check a training script at any number of ranks"),
    ):
        parsers[name] = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        parsers[name].set_defaults(run=run)
    commands.add_parser("status", help=status.SUMMARY)  # `__main__` runs it.
    bench.add_arguments(parsers["bench"])
    survive.add_arguments(parsers["survive"])
    plan.add_arguments(parsers["plan"])
    words, passed_on = sys.argv[1:], []
    if words[:1] == ["plan"] and "--" in words:  # argparse cannot leave the rest to a script.
        words, passed_on = words[: words.index("--")], words[words.index("--") + 1 :]
    arguments = parser.parse_args(words, argparse.Namespace(passed_on=passed_on))
    register()
    try:
        return arguments.run(arguments)
    except UsageError as error:
        parsers[arguments.command].error(str(error))
    except BuildError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
