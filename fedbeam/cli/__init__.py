"""The command line: argument parsing and printing only."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import fedbeam
from fedbeam.cli import commands, startup
from fedbeam.cli.printing import note
from fedbeam.errors import FedbeamError

_INTERRUPTED = 130
_EXAMPLE = """\
example:
  fedbeam init runs/digits --plan plan.pb --checkpoint initial.ckpt --min-clients 10
  fedbeam round runs/digits --round 1 --updates uploads/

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
    parser = argparse.ArgumentParser(
        prog="fedbeam", description=fedbeam.__doc__, epilog=_EXAMPLE, **style
    )
    parser.add_argument("--version", action="version", version=f"fedbeam {fedbeam.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{module.name}")
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(
            module.name,
            help=description.splitlines()[0],
            description=description,
            epilog=f"example:\n  {command.EXAMPLE}",
            **style,
        )
        subparser.set_defaults(command=command, parser=subparser)
        command.add_arguments(subparser)
    return parser
