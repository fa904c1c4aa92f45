"""Run one round as one Beam job.

It is safe to run again after any failure. A scheduler should pass --round, so that a retry
reports the committed round and does not start the next.
"""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.printing import progress_bar, say_json
from fedbeam.cli.summaries import round_json, say_round

EXAMPLE = "fedbeam round runs/digits --round 1 --updates uploads/"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("--round", type=shared.positive, metavar="N", help="default: the open one")
    parser.add_argument(
        "--updates", metavar="URI", help="a folder in place of RUN/uploads/N; needs --round"
    )
    shared.add_exclude(parser, "clients to leave out")
    shared.add_json(parser)
    shared.add_beam_options(parser)


def run(arguments: argparse.Namespace) -> None:
    with progress_bar("Folding", "shard") as progress:
        result = fedbeam.run_round(
            arguments.run,
            arguments.round,
            arguments.updates,
            arguments.beam_options,
            exclude=arguments.exclude,
            storage_options=arguments.storage_options,
            progress=progress,
        )
    if arguments.json:
        say_json(round_json(result))
    else:
        say_round(result)
