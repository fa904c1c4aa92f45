"""Show where a run stands."""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.printing import say, say_json, table
from fedbeam.cli.summaries import round_json

EXAMPLE = "fedbeam status runs/digits"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("--all", action="store_true", help="every round, not only the last 20")
    shared.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    status = fedbeam.status(
        arguments.run, all=arguments.all, storage_options=arguments.storage_options
    )
    if arguments.json:
        rounds = [round_json(each) | {"late": status.late[each.round]} for each in status.rounds]
        say_json({"round": status.round, "rounds": rounds})
        return
    rows = [
        (each.round, each.accepted, each.commit.counts.rejected, status.late[each.round])
        for each in status.rounds
    ]
    say(*table([("round", "accepted", "rejected", "late"), *rows]))
    say(f"Round {status.round + 1} is open.")
