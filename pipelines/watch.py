"""Runs each round as soon as it is ready, in one long-lived process."""

import threading
import time
from collections.abc import Callable

from fedbeam.errors import (
    FedbeamError,
    JobError,
    NotReadyError,
    RoundError,
    StorageError,
    UsageError,
)
from fedbeam.pipelines.round import run_round
from fedbeam.pipelines.runners.launcher import Launcher
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.runs import commits, paths
from fedbeam.runs.history import RoundResult
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import count_clients, is_upload
from fedbeam.steps.tasks import load_plan
from fedbeam.storage import Location, StorageOptions

_LOCAL_PAUSE, _REMOTE_PAUSE, _LONGEST_PAUSE = 0.05, 1.0, 60.0
# A large folder is listed less often, so that listing takes at most this share of the time.
_LISTING_SHARE = 0.2


class Watcher:
    """Decides when the open round is due. Several may watch one run: the commit picks a winner."""

    def __init__(
        self,
        run: Run,
        goal: int,
        deadline: float | None = None,
        options: BeamOptions = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if goal < (least := run.config().settings.min_clients):
            raise UsageError(
                f"The goal {goal} is below the run's --min-clients. Give {least} or more."
            )
        Launcher(options).require_runnable(run.folder)
        self.run, self.goal = run, goal
        self._deadline, self._options, self._clock = deadline, options, clock
        self._seen: dict[str, tuple] = {}
        self._fell_short: dict[str, tuple] | None
        self._open(commits.open_round(run))

    def due(self) -> bool:
        """Whether to call `finish_round` now. Never for uploads that have already fallen short."""
        if self.run.is_committed(self.round):
            return True
        found = self.run.folder.versions(paths.uploads(self.round))
        stale = set(self.run.inputs(self.round).stale if found else ())
        self._seen = {p: version for p, version in found.items() if is_upload(p) and p not in stale}
        overdue = self._deadline is not None and self._clock() - self._opened >= self._deadline
        needed = self.run.config().settings.min_clients if overdue else self.goal
        return count_clients(self._seen) >= needed and self._seen != self._fell_short

    def finish_round(self) -> RoundResult:
        """Runs the open round, unless a rival has, and opens the next."""
        try:
            result = run_round(self.run.folder, self.round, options=self._options)
        except (NotReadyError, RoundError):
            self._fell_short = self._seen
            raise
        self._open(self.round + 1)
        return result

    def _open(self, round: int) -> None:
        self.round, self._opened = round, self._clock()
        self._fell_short = None


def watch(
    run: Location,
    goal: int,
    deadline: float | None = None,
    rounds: int | None = None,
    options: BeamOptions = None,
    *,
    storage_options: StorageOptions = None,
    on_round: Callable[[RoundResult], None] = lambda result: None,
    on_setback: Callable[[FedbeamError], None] = lambda error: None,
    stop: threading.Event | None = None,
) -> int:
    """Starts a round at `goal` uploads, or `deadline` seconds after it opened if it has enough.

    Returns the last committed round, once `rounds` more are done or `stop` is set. A round that
    is under way is finished first.
    """
    watcher = Watcher(Run.open(run, storage_options), goal, deadline, options)
    load_plan(watcher.run).runner("server")  # TensorFlow loads while there is nothing else to do.
    stop, first = stop or threading.Event(), watcher.round
    shortest = pause = _LOCAL_PAUSE if watcher.run.folder.is_local else _REMOTE_PAUSE
    while not stop.is_set() and (rounds is None or watcher.round < first + rounds):
        began = time.monotonic()
        try:
            if watcher.due():
                on_round(watcher.finish_round())
                pause = shortest
                continue
            pause = max(shortest, (time.monotonic() - began) / _LISTING_SHARE)
        except (NotReadyError, RoundError) as error:
            on_setback(error)
        except (StorageError, JobError) as error:
            on_setback(error)
            pause *= 2
        stop.wait(pause := min(pause, _LONGEST_PAUSE))
    return watcher.round - 1
