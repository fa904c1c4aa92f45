"""Start a new run from the state before a round.

This is also how to roll back. With --exclude, the round is redone without those clients. Later
uploads were trained on the old model, and are not carried over.
"""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.printing import progress_bar, say
from fedbeam.cli.views import say_round

EXAMPLE = "fedbeam fork runs/digits runs/digits-clean --round 7 --exclude client-13"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("new", metavar="NEW", help="the new run's folder")
    parser.add_argument(
        "--round", required=True, type=shared.positive, metavar="N", help="the fork's first round"
    )
    shared.add_exclude(parser, "redo round N from a copy of its uploads, less these clients'")
    shared.add_beam_options(parser)


def run(arguments: argparse.Namespace) -> None:
    with progress_bar("Folding", "shard") as progress:
        result = fedbeam.fork(**shared.keywords(arguments), progress=progress)
    if result.redone:
        say_round(result.redone)
        if result.distance is not None:
            say(f"The model moved {result.distance:.4g} (L2) from where the parent had it.")
        say(f"The uploads were copied, so {result.run} needs its own `fedbeam expire`.")
    say(f"Forked into {result.run}. Round {result.open_round} is open.")
