"""Change a run's settings, plan or state, from the next round that begins.

With no option it prints the settings and their history. It is safe beside `watch` and `serve`.
The value `off` turns off the clip, the noise, the budget or a limit. Defaults are those of `init`.
"""

import argparse
from typing import TYPE_CHECKING

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli import settings, views
from fedbeam.cli.printing import say, say_json, table
from fedbeam.errors import UsageError
from fedbeam.text import counted

if TYPE_CHECKING:
    from fedbeam.steps.configure import Configuration

EXAMPLE = (
    "fedbeam configure runs/mine --learning-rate 0.5 --min-clients 20\n"
    "  fedbeam configure runs/digits --set server/client_work/learning_rate=0.01"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    _, for_plans = settings.add_settings(parser, is_new=False)
    for_plans.add_argument("--plan", metavar="P", help="a plan to go on with, from the run's state")
    for_plans.add_argument(
        "--checkpoint",
        metavar="C",
        help="a new query's epsilon and bounds (default: the initial.ckpt beside the plan)",
    )
    for_plans.add_argument(
        "--set",
        nargs="+",
        action="extend",
        metavar="TENSOR=VALUE",
        help="new values in the plan's state, such as a learning rate",
    )
    parser.add_argument("--yes", action="store_true", help="even if it ends the privacy guarantee")
    shared.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    given = settings.keywords(arguments)
    given["set"] = {}
    for entry in arguments.set or ():
        name, equals, text = entry.partition("=")
        if not equals:
            raise UsageError(f"Cannot read --set {entry!r}. Write TENSOR=VALUE.")
        given["set"][name.strip()] = settings.parse_value(text)
    result = fedbeam.configure(**given)
    if arguments.json:
        say_json({name: value for name, value in vars(result).items() if name != "config"})
    else:
        lines = _change_lines(result) if result.changed else _setting_lines(result)
        say(*lines, *views.privacy_lines(result.privacy))


def _change_lines(result: "Configuration") -> list[str]:
    change = result.changes[-1]
    lines = [f"From round {change.round} on:", *(f"  {note}" for note in change.notes)]
    if result.set_aside:
        lines.append(f"Set aside {counted(result.set_aside, 'upload')}, trained on replaced files.")
    return lines


def _setting_lines(result: "Configuration") -> list[str]:
    from fedbeam.steps.configure import spell
    from fedbeam.steps.settings import flag

    rows = [(flag(name), spell(name, value)) for name, value in result.settings.items()]
    history = views.change_lines(result.changes) or ["Nothing has changed since the run began."]
    return [result.config.describe(), *table(rows, indent="  "), "", *history]
