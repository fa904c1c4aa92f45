"""Show where a run stands.

By default it shows the plan or model, the last 20 rounds, signs of trouble, rejections by reason,
evaluations and the open round.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli import views
from fedbeam.cli.printing import say, say_csv, say_json
from fedbeam.errors import UsageError

EXAMPLE = "fedbeam status runs/digits\n  fedbeam status runs/digits --round 7 --outliers"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    rounds = parser.add_mutually_exclusive_group()
    rounds.add_argument("--all", action="store_true", help="every round, not only the last 20")
    rounds.add_argument("--round", type=int, metavar="N", help="list this round's uploads")
    parser.add_argument(
        "--outliers",
        action="store_true",
        help="reread the uploads of --round, and list those that stand out in size or direction",
    )
    shared.add_json(parser)
    parser.add_argument(
        "--csv", action="store_true", help="print CSV: the whole history, or what --round lists"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.json and arguments.csv:
        raise UsageError("--json and --csv are two formats. Choose one.")
    found = fedbeam.status(
        **shared.keywords(arguments, "csv") | {"all": arguments.all or arguments.csv}
    )
    as_lines, as_json, as_rows = _views(arguments)
    if arguments.json:
        say_json(as_json(found))
    elif arguments.csv:
        say_csv(as_rows(found))
    else:
        say(*as_lines(found))


def _views(arguments: argparse.Namespace) -> Sequence[Callable[[Any], Any]]:
    """Returns the functions that give the result as lines, as JSON and as rows."""
    if arguments.outliers:
        return lambda found: views.outlier_lines(found, arguments.run), vars, views.outlier_rows
    if arguments.round is not None:
        return views.upload_lines, views.uploads_json, views.upload_rows
    return views.status_lines, views.status_json, views.history_rows
