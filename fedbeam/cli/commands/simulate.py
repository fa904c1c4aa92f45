"""Run rounds with simulated clients.

Each round samples clients, runs a function of yours or the plan's own client graph for each, and
aggregates their uploads. A client that fails is reported and left out. After an interruption, the
same command runs only what is left.
"""

import argparse
from typing import Any

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.loading import load
from fedbeam.cli.long_running import add_evaluation, add_tensorboard, evaluated_lines
from fedbeam.cli.printing import note, progress_bar, say
from fedbeam.cli.views import say_round

EXAMPLE = (
    "fedbeam simulate runs/mine --train my.py:train --population 100 --clients 20 --rounds 30\n"
    "  fedbeam simulate runs/digits --data data/digits --clients 20 --rounds 30"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    model = parser.add_argument_group("for a model")
    shared.add_train(model)
    model.add_argument(
        "--population",
        nargs="+",
        metavar="N",
        help="how many clients there are, or else their names (default: --clients)",
    )
    parser.add_argument_group("for a plan").add_argument(
        "--data",
        metavar="URI",
        help="a folder with each client's examples in <client>.tfrecord, gzipped or not",
    )
    parser.add_argument(
        "--clients", type=shared.positive, metavar="K", help="clients in each round (default: all)"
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
    add_evaluation(parser)
    add_tensorboard(parser)
    shared.add_beam_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    above_the_bar = tqdm.external_write_mode()
    keywords: dict[str, Any] = shared.keywords(arguments) | {
        "train": arguments.train and load(arguments.train),
        "evaluate": arguments.evaluate and load(arguments.evaluate),
        "population": _population(arguments.population),
        "on_round": above_the_bar(say_round),
        "on_evaluation": above_the_bar(lambda evaluation: say(*evaluated_lines(evaluation))),
        "on_setback": above_the_bar(lambda text: note(*text.split("\n"))),
    }
    with progress_bar("Training", "client") as progress:
        fedbeam.simulate(**keywords, progress=progress)


def _population(words: list[str] | None) -> int | list[str] | None:
    if words and len(words) == 1 and words[0].isdecimal():
        return int(words[0])
    return words and [name.strip() for word in words for name in word.split(",") if name.strip()]
