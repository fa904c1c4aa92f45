"""Run rounds with simulated clients.

Each round samples clients, runs the plan's own client graph on their examples, and aggregates their
uploads. A client that fails is reported and left out. After an interruption, the same command runs
only what is left.
"""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.long_running import add_tensorboard, with_tensorboard
from fedbeam.cli.printing import note, progress_bar
from fedbeam.cli.views import say_round

EXAMPLE = "fedbeam simulate runs/digits --data data/digits --clients 20 --rounds 30"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument(
        "--data",
        required=True,
        metavar="URI",
        help="a folder with each client's examples in <client>.tfrecord, gzipped or not",
    )
    parser.add_argument(
        "--clients", required=True, type=shared.positive, metavar="K", help="clients in each round"
    )
    parser.add_argument(
        "--rounds",
        type=shared.positive,
        default=1,
        metavar="N",
        help="run N more rounds (default: 1)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="S", help="decides who is sampled (default: 0)"
    )
    add_tensorboard(parser)
    shared.add_beam_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    above_the_bar = tqdm.external_write_mode()
    with progress_bar("Training", "client") as progress:
        fedbeam.simulate(
            arguments.run,
            arguments.data,
            arguments.clients,
            arguments.rounds,
            arguments.beam_options,
            seed=arguments.seed,
            storage_options=arguments.storage_options,
            on_round=above_the_bar(with_tensorboard(arguments, say_round)),
            on_setback=above_the_bar(note),
            progress=progress,
        )
