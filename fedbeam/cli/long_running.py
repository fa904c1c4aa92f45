"""What the commands that run many rounds share: evaluation, `--tensorboard` and a clean stop."""

import argparse
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from fedbeam.cli.arguments import positive
from fedbeam.cli.loading import load
from fedbeam.cli.printing import metric_value, note, say, table
from fedbeam.errors import FedbeamError

if TYPE_CHECKING:
    from fedbeam.reporting.tensorboard import EventFiles
    from fedbeam.runs.evaluations import Evaluation

_Result = TypeVar("_Result")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def add_evaluation(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("evaluation while training")
    group.add_argument(
        "--evaluate", metavar="FILE.py:NAME", help="evaluate(weights), which returns metrics"
    )
    group.add_argument("--evaluate-plan", metavar="P", help="or else an evaluation plan")
    group.add_argument("--evaluate-data", metavar="URI", help="its <client>.tfrecord files")
    group.add_argument(
        "--evaluate-every", type=positive, metavar="N", help="every N rounds (default: 1)"
    )


def evaluation_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags of `add_evaluation` as keywords, with a callback that shows each result."""
    flags = {name: value for name, value in vars(arguments).items() if name.startswith("evaluate")}
    is_wanted = any(flags.values())
    return flags | {
        "evaluate": arguments.evaluate and load(arguments.evaluate),
        "on_evaluation": with_tensorboard(arguments, _say_evaluation)
        if is_wanted
        else _say_evaluation,
    }


def _say_evaluation(evaluation: "Evaluation") -> None:
    rows = [(name, metric_value(value)) for name, value in evaluation.metrics.items()]
    say(f"Round {evaluation.round} evaluated, as {evaluation.name}", *table(rows, indent="  "))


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


def with_tensorboard(
    arguments: argparse.Namespace, report: Callable[[_Result], None]
) -> Callable[[_Result], None]:
    """Writes the history so far, and returns `report` with whatever is new written first."""
    if arguments.tensorboard is None:
        return report
    events = write_tensorboard(arguments)

    def update_then_report(result: _Result) -> None:
        try:
            events.update()
        except FedbeamError as error:  # Training matters more than its curves.
            note(f"TensorBoard's files will catch up after the next round. {error}")
        report(result)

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
