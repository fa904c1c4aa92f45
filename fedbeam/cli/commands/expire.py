"""Delete old uploads, seeds, savepoints and abandoned attempts.

Without --yes it only lists them. Commits, metrics, the newest state, the open round's files and
anything outside the run are never deleted. An expired round can no longer be replayed.
"""

import argparse
import collections
import re

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.printing import byte_size, say, table
from fedbeam.text import counted

EXAMPLE = "fedbeam expire runs/digits --keep-uploads 30 --keep-savepoints 100 --yes"

_NUMBERED = re.compile(r"/[0-9]{6,}(/.*)?$")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument(
        "--keep-uploads", required=True, type=int, metavar="N", help="of the last N rounds"
    )
    parser.add_argument(
        "--keep-savepoints", type=shared.positive, metavar="N", help="the last N (default: all)"
    )
    parser.add_argument("--yes", action="store_true", help="delete them")


def run(arguments: argparse.Namespace) -> None:
    result = fedbeam.expire(**shared.keywords(arguments))
    kinds = collections.defaultdict(list)
    for each in result.expired:
        kinds[each.kind, _NUMBERED.sub("", each.path)].append(each)
    rows = [
        (
            kind,
            " to ".join(dict.fromkeys([group[0].path, group[-1].path])),
            counted(sum(each.files for each in group), "file"),
            byte_size(sum(each.size for each in group)),
        )
        for (kind, _), group in kinds.items()
    ]
    heading = "Deleted:" if result.deleted else "With --yes, this would delete:"
    if result.kept:
        heading = "Deleted, as far as the storage allows:"
    say(heading if rows else "Nothing to delete.", *table(rows, indent="  "))
    if result.kept:
        say("The storage still keeps data from these, which can be read or restored:")
        for place, end in result.kept.items():
            say(f"  {place}, until {end or 'someone with more rights deletes it'}")
    if result.versions_unknown:
        say(
            "The bucket would not list old versions. If it has versioning, it keeps these files: "
            "run this again with the rights to list and delete versions."
        )
    if result.outside:
        say("These have expired too, but lie outside the run, so delete them yourself:")
        say(*(f"  {folder}" for folder in result.outside))
