"""What the commands that run many rounds share: a log, evaluation, TensorBoard and a clean stop."""

import argparse
import contextlib
import datetime
import json
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fedbeam.cli.arguments import keywords, positive
from fedbeam.cli.loading import load
from fedbeam.cli.printing import metric_value, note, say, table
from fedbeam.cli.views import round_json, round_lines
from fedbeam.errors import FedbeamError

if TYPE_CHECKING:
    from fedbeam.runs.evaluations import Evaluation
    from fedbeam.runs.history import RoundResult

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


def evaluated_lines(evaluation: "Evaluation") -> list[str]:
    rows = [(name, metric_value(value)) for name, value in evaluation.metrics.items()]
    return [f"Round {evaluation.round} evaluated, as {evaluation.name}", *table(rows, indent="  ")]


class Log:
    """A command's log. Each entry has a time and a level, and warnings go to standard error."""

    def __init__(self, format: str) -> None:
        self._is_json = format == "json"
        self._lock = threading.Lock()  # A server's threads write too.

    def info(self, message: str, **fields: Any) -> None:
        self._write(say, "info", message, fields)

    def warning(self, message: str) -> None:
        self._write(note, "warning", message, {})

    def round(self, result: "RoundResult") -> None:
        fields = round_json(result) | {"rejected": result.commit.counts.rejected}
        self._event(round_lines(result), fields)

    def evaluation(self, evaluation: "Evaluation") -> None:
        fields = {"round": evaluation.round, "evaluation": evaluation.name}
        self._event(evaluated_lines(evaluation), fields | {"metrics": evaluation.metrics})

    def run(self, command: Callable[[threading.Event], object]) -> int:
        """Runs a command until it ends or is signalled to stop, and returns its exit status."""
        try:
            with stop_on_signal() as stop:
                command(stop)
        except FedbeamError as error:
            self._write(note, "error", f"fedbeam: {error}", {})
            return error.exit_status
        return 0

    def _event(self, lines: list[str], fields: dict[str, Any]) -> None:
        """Writes the lines as text, or the first with the fields as JSON."""
        for line in lines[:1] if self._is_json else lines:
            self.info(line, **fields)

    def _write(self, write: Callable[[str], None], level: str, message: str, fields: dict) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        time = now.replace("+00:00", "Z")
        with self._lock:
            if self._is_json:
                write(json.dumps({"time": time, "level": level, "message": message, **fields}))
            else:
                write(f"{time} {level.upper():7} {message}")


def add_log_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--log-format",
        type=str.lower,
        choices=["text", "json"],
        default="text",
        help="json writes one object on each line (default: text)",
    )


def add_driver_flags(parser: argparse.ArgumentParser) -> None:
    """Adds what `watch` and `serve` share."""
    add_log_format(parser)
    add_tensorboard(parser)
    add_evaluation(parser)


def driver_keywords(arguments: argparse.Namespace, log: Log) -> dict[str, Any]:
    """Returns the flags of `watch` or `serve` as keywords, with callbacks that write to the log."""
    return keywords(arguments, "log_format") | {
        "evaluate": arguments.evaluate and load(arguments.evaluate),
        "on_round": log.round,
        "on_evaluation": log.evaluation,
    }


def add_tensorboard(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tensorboard", metavar="DIR", help="keep the run's history in TensorBoard's event files"
    )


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
