"""Run each round as soon as it is ready.

It goes on after storage errors, and two may watch one run. On SIGINT or SIGTERM it finishes the
round that is under way, and exits with 0.
"""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.long_running import (
    add_evaluation,
    add_tensorboard,
    evaluation_keywords,
    stop_on_signal,
    with_tensorboard,
)
from fedbeam.cli.printing import note
from fedbeam.cli.views import say_round

EXAMPLE = "fedbeam watch gs://bucket/digits --goal 500 --deadline 10m"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    shared.add_schedule(parser)
    add_evaluation(parser)
    add_tensorboard(parser)
    shared.add_beam_options(parser)


def run(arguments: argparse.Namespace) -> None:
    with stop_on_signal() as stop:
        fedbeam.watch(
            **shared.keywords(arguments) | evaluation_keywords(arguments),
            on_round=with_tensorboard(arguments, say_round),
            on_warning=lambda warning: note(f"Still watching. {warning}"),
            stop=stop,
        )
