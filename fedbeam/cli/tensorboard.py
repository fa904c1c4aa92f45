"""`--tensorboard DIR`, for the commands that run rounds."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from fedbeam.cli.printing import note
from fedbeam.errors import FedbeamError

if TYPE_CHECKING:
    from fedbeam.reporting.tensorboard import EventFiles
    from fedbeam.runs.history import RoundResult

OnRound = Callable[["RoundResult"], None]


def add_tensorboard(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tensorboard", metavar="DIR", help="keep the run's history in TensorBoard's event files"
    )


def write_tensorboard(arguments: argparse.Namespace) -> "EventFiles":
    from fedbeam.reporting.tensorboard import EventFiles

    events = EventFiles(
        arguments.run, arguments.tensorboard, storage_options=arguments.storage_options
    )
    events.update()
    return events


def with_tensorboard(arguments: argparse.Namespace, on_round: OnRound) -> OnRound:
    """Writes the history so far, and returns `on_round` with each new round written first."""
    if arguments.tensorboard is None:
        return on_round
    events = write_tensorboard(arguments)

    def update_then_report(result: "RoundResult") -> None:
        try:
            events.update()
        except FedbeamError as error:  # Training matters more than its curves.
            note(f"TensorBoard's files will catch up after the next round. {error}")
        on_round(result)

    return update_then_report
