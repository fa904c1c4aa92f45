"""Admits checked uploads into one round's folder, until the round closes."""

import contextlib
import threading
from collections.abc import Iterator

from fedbeam.engine.fold import Folding
from fedbeam.errors import RoundClosedError
from fedbeam.privacy.seeds import Seed
from fedbeam.runs import paths
from fedbeam.runs.records import RoundInputs
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import count_clients, list_uploads
from fedbeam.serving.tokens import is_token, new_token
from fedbeam.steps.tasks import load_aggregation, load_plan

_SUFFIX = ".ckpt"


def is_from_device(path: str) -> bool:
    """Whether an upload has such a name as an inbox gives."""
    return path.endswith(_SUFFIX) and is_token(path.removesuffix(_SUFFIX))


class Inbox:
    """It is shut before the round lists its uploads, so each one that it took is counted."""

    def __init__(self, run: Run, round: int, start: RoundInputs, goal: int) -> None:
        self._run, self._round, self._goal, self._stale = run, round, goal, set(start.stale)
        self._folder = run.folder / paths.uploads(round)
        aggregation = load_aggregation(run, start.files)
        self.upload_limit = aggregation.upload_limit
        self._resources = contextlib.ExitStack()
        folding = Folding(load_plan(run), aggregation, Seed.draw())
        self._examine = self._resources.enter_context(folding.examiner())
        self._examining = threading.Lock()
        self._changed = threading.Condition()
        self._room = self._writing = 0
        self._shut = False

    @property
    def has_room(self) -> bool:
        return self._room > 0 and not self._shut

    def open(self, at_least: int = 0) -> None:
        """Makes room for what the goal lacks."""
        found = set(list_uploads(self._folder))
        with self._changed:
            self._room = max(self._goal - count_clients(found - self._stale), at_least)
            self._shut = False

    def add(self, upload: bytes) -> None:
        """Returns once the upload is durable. A bad one raises CheckpointError."""
        with self._examining:
            self._examine(upload)
        with self._place():
            self._folder.write(new_token() + _SUFFIX, upload)

    def wait_until_full(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not (self.has_room or self._writing), timeout)

    def shut(self) -> None:
        with self._changed:
            self._shut = True
            self._changed.wait_for(lambda: not self._writing)

    def close(self) -> None:
        self._resources.close()

    @contextlib.contextmanager
    def _place(self) -> Iterator[None]:
        committed = self._run.is_committed(self._round)  # Another driver may have run the round.
        with self._changed:
            if committed or not self.has_room:
                raise RoundClosedError(f"Round {self._round} is closed.")
            self._room -= 1
            self._writing += 1
        stored = False
        try:
            yield
            stored = True
        finally:
            with self._changed:
                self._room += not stored
                self._writing -= 1
                self._changed.notify_all()
