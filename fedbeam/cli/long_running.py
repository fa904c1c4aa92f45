"""What the commands that run many rounds share: `--tensorboard`, and a clean stop."""

import argparse
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from fedbeam.cli.printing import note
from fedbeam.errors import FedbeamError

if TYPE_CHECKING:
    from fedbeam.reporting.tensorboard import EventFiles
    from fedbeam.runs.history import RoundResult

OnRound = Callable[["RoundResult"], None]


_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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


@contextlib.contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """Yields an event that SIGINT or SIGTERM sets. A second signal ends the process, safely."""
    stop = threading.Event()

    def handle(*_: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        # The interrupted thread may hold the event's lock.
        threading.Thread(target=stop.set).start()

    before = {number: signal.signal(number, handle) for number in _SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
