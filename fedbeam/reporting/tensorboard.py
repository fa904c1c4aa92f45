"""TensorBoard's event files, made from a run's history.

A file's bytes depend on the history alone, and a later round only adds to their end. So a restart,
or a second writer, repeats what is there and doubles no point. Each evaluation has a subfolder,
which TensorBoard draws as a run of its own.
"""

import collections
import datetime
import functools
import re
import threading
from collections.abc import Callable
from typing import Any

from fedbeam.errors import FedbeamError, StorageError, UsageError
from fedbeam.formats.tfrecord import encode_record
from fedbeam.privacy.accounting import round_up
from fedbeam.reporting.display import curves
from fedbeam.reporting.status import read_many
from fedbeam.runs.evaluations import list_evaluations, read_evaluation
from fedbeam.runs.history import committed_rounds, read_metrics
from fedbeam.runs.run import Run
from fedbeam.storage import Location

# An object cannot be appended to, so this bounds what each round has to send again.
_ROUNDS_IN_A_FILE = 1000
_FILE_NAME = re.compile(r"events\.out\.tfevents\.[0-9]+\.fedbeam-(\w+)-([0-9]+)")

_Callback = Callable[[Any], None]


class EventFiles:
    """A folder of event files that follows one run."""

    def __init__(self, run: Location, folder: Location) -> None:
        self._run = Run.open(run)
        self.folder = self._run.open_beside(folder)
        found = list(filter(None, map(_FILE_NAME.fullmatch, self.folder.children())))
        if any(match[1] != self._run.info.id for match in found):
            raise UsageError(
                f"{self.folder} holds the events of another run, and TensorBoard would draw the "
                "two as one curve. Give each run a folder of its own."
            )
        # Every file but the last is complete.
        self._first = max((int(match[2]) for match in found), default=0)
        self._records: list[bytes] = []
        self._evaluated: dict[tuple[int, str], bytes] = {}

    def update(self) -> None:
        """Adds the committed rounds and the evaluations that are not there yet."""
        self._add_rounds()
        self._add_evaluations()

    def _add_evaluations(self) -> None:
        new = [key for key in list_evaluations(self._run) if key not in self._evaluated]
        read = read_many(self._run, lambda key: read_evaluation(self._run, *key), new)
        evaluated = self._evaluated | {
            (each.round, each.name): _scalars(each.round, each.evaluated_at, each.metrics)
            for each in read
        }
        by_name = collections.defaultdict(list)
        for (_, name), record in sorted(evaluated.items()):
            by_name[name].append(record)
        for name in {name for _, name in new}:
            self._write(f"evaluation-{name}/", 0, by_name[name])
        self._evaluated = evaluated

    def _add_rounds(self) -> None:
        rounds = committed_rounds(self._run)
        self._first = max(self._first, rounds.start)
        while True:
            stop = self._first + _ROUNDS_IN_A_FILE
            missing = range(self._first + len(self._records), min(stop, rounds.stop))
            if missing or not self._records:  # Even with no rounds, a bad folder shows at once.
                records = [*self._records, *read_many(self._run, self._round_record, missing)]
                self._write("", self._first, records)
                self._records = records
            if rounds.stop <= stop:
                return
            self._first, self._records = stop, []

    def _round_record(self, round: int) -> bytes:
        commit = self._run.commit(round)
        values = {
            **read_metrics(self._run, commit),
            "fedbeam/accepted": commit.counts.accepted,
            "fedbeam/rejected": commit.counts.rejected,
            "fedbeam/left_out": commit.counts.left_out or None,
            "fedbeam/seconds": commit.seconds,
            "fedbeam/moved": commit.moved,
        }
        if commit.spent:
            total = commit.spent.total
            # An event holds a float32, which must not round epsilon down.
            values["fedbeam/epsilon"] = total.epsilon and round_up(total.epsilon * (1 + 1e-7), 6)
            values["fedbeam/rounds_left"] = total.rounds_left
        return _scalars(round, commit.committed_at, values)

    def _write(self, subfolder: str, first: int, records: list[bytes]) -> None:
        info = self._run.info
        created = _timestamp(info.created_at)
        name = f"{subfolder}events.out.tfevents.{int(created)}.fedbeam-{info.id}-{first:09d}"
        data = _framed(wall_time=created, file_version="brain.Event:2") + b"".join(records)
        if not (self.folder.is_local and self.folder.exists(name)):
            self.folder.write(name, data, durable=False)
            return
        # In place, since TensorBoard keeps a local file open and would not see it replaced.
        try:
            with open(self.folder.locate(name), "r+b") as file:
                present = file.read()
                file.write(data[len(present) :])
            if present[: len(data)] != data[: len(present)]:  # An earlier round was evaluated.
                self.folder.write(name, data, durable=False)
        except OSError as error:
            raise StorageError(
                f"Cannot add to {self.folder.locate(name)}: {error.strerror}. "
                "Check its permissions, and the space on its disk."
            ) from None


def follow(
    run: Run, folder: Location | None, on_warning: Callable[[str], None], *callbacks: _Callback
) -> list[_Callback]:
    """Writes the history so far, and wraps the callbacks so that each first writes what is new."""
    if folder is None:
        return list(callbacks)
    events, lock = EventFiles(run.folder, folder), threading.Lock()
    events.update()

    def update_then(callback: _Callback, result: Any) -> None:
        try:
            with lock:  # Evaluations come on a thread of their own.
                events.update()
        except FedbeamError as error:  # Training matters more than its curves.
            on_warning(f"TensorBoard's files will catch up after the next round. {error}")
        callback(result)

    return [functools.partial(update_then, callback) for callback in callbacks]


def _scalars(round: int, time: str, values: dict[str, Any]) -> bytes:
    scalars = [
        {"tag": name + suffix, "simple_value": number}
        for name, value in values.items()
        for suffix, number in ({} if value is None else curves(value)).items()
    ]
    return _framed(step=round, wall_time=_timestamp(time), summary={"value": scalars})


def _framed(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event  # Only those who write events pay for it.

    return encode_record(Event(**fields).SerializeToString(deterministic=True))


def _timestamp(time: str) -> float:
    return datetime.datetime.fromisoformat(time).timestamp()
