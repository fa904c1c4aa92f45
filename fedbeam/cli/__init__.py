"""The command line: argument parsing and printing only."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import fedbeam
from fedbeam.cli import commands, startup
from fedbeam.cli.printing import note
from fedbeam.errors import FedbeamError

_INTERRUPTED = 130
_JOBS = {
    "start a run": ("compile", "check", "init", "configure"),
    "run its rounds": ("simulate", "round", "watch", "serve", "client"),
    "see the results": ("status", "report", "evaluate", "export", "inspect"),
    "go back, and clear up": ("replay", "fork", "expire"),
}
_EXAMPLE = """\
example:
  fedbeam init runs/mine --model model.safetensors --min-clients 10
  fedbeam simulate runs/mine --train my.py:train --population 100 --clients 20 --rounds 30

exit status: 0 done, 1 failed, 2 wrong usage, 3 a replay differs,
  4 the privacy budget is spent, 75 the round is not ready yet"""


def main() -> NoReturn:
    startup.silence_logs()
    sys.exit(run(sys.argv[1:], owns_process=True))


def run(argv: Sequence[str], owns_process: bool = False) -> int:
    """Runs one command, and returns its exit status."""
    arguments, unknown = build_parser().parse_known_args(argv)
    if "beam_options" in arguments:
        arguments.beam_options = unknown
    elif unknown:
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        if owns_process:
            startup.prepare_process(arguments)
        status = arguments.command.run(arguments) or 0
        sys.stdout.flush()
        return status
    except FedbeamError as error:
        note(f"fedbeam: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        note("fedbeam: interrupted. It is safe to run the command again.")
        return _INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def build_parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {
        "allow_abbrev": False,
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }
    parser = argparse.ArgumentParser(prog="fedbeam", description=fedbeam.__doc__, **style)
    parser.add_argument("--version", action="version", version=f"fedbeam {fedbeam.__version__}")
    subparsers = parser.add_subparsers(
        metavar="COMMAND", required=True, help="one of those below; each has its own --help"
    )
    overview = []
    for job, names in _JOBS.items():
        overview.append(f"{job}:")
        for name in names:
            command = importlib.import_module(f"{commands.__name__}.{name}")
            description, example = command.__doc__ or "", f"example:\n  {command.EXAMPLE}"
            overview.append(f"  {name:10} {description.splitlines()[0]}")
            subparser = subparsers.add_parser(
                name, description=description, epilog=example, **style
            )
            subparser.set_defaults(command=command, parser=subparser)
            command.add_arguments(subparser)
        overview.append("")
    parser.epilog = "\n".join([*overview, _EXAMPLE])
    return parser
