"""Runs each round as soon as it is ready, in one long-lived process."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from fedbeam.errors import JobError, NotReadyError, RoundError, StorageError
from fedbeam.pipelines.evaluate import Evaluate
from fedbeam.pipelines.evaluation_loop import EvaluationLoop, OnEvaluation
from fedbeam.pipelines.monitor import RoundMonitor
from fedbeam.pipelines.round import run_round
from fedbeam.pipelines.runners.launcher import Launcher
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.reporting.health import Health, serve_health
from fedbeam.reporting.tensorboard import follow
from fedbeam.runs import commits
from fedbeam.runs.history import RoundResult
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import count_clients, list_waiting
from fedbeam.steps.round import open_config
from fedbeam.steps.schedule import check_goal
from fedbeam.steps.sources import Source
from fedbeam.steps.spending import require_budget
from fedbeam.steps.tasks import load_server_step
from fedbeam.storage import Location, StorageOptions

_LOG = logging.getLogger(__name__)
_LONGEST_PAUSE = 60.0


def watch(
    run: Location,
    goal: int,
    deadline: float | None = None,
    rounds: int | None = None,
    options: BeamOptions = None,
    *,
    evaluate: Evaluate | None = None,
    evaluate_plan: Source | None = None,
    evaluate_data: Location | None = None,
    evaluate_every: int | None = None,
    tensorboard: Location | None = None,
    metrics_host: str = "localhost",
    metrics_port: int | None = None,
    storage_options: StorageOptions = None,
    on_ready: Callable[[str], None] = lambda url: None,
    on_round: Callable[[RoundResult], None] = lambda result: None,
    on_evaluation: OnEvaluation = lambda evaluation: None,
    on_warning: Callable[[str], None] = _LOG.warning,
    stop: threading.Event | None = None,
) -> int:
    """Runs each round once it has enough uploads, and retries after temporary failures.

    Args:
        run: The run's folder.
        goal: The number of uploads at which a round starts.
        deadline: The seconds after which a round starts with as few as the run's `min_clients`.
        rounds: How many more rounds to run. By default there is no end.
        options: Beam's options for the rounds.
        evaluate: A function that takes the weights and returns metrics. It runs on a thread of its
            own, beside the next rounds, and its results are stored as `fedbeam.evaluate` does.
        evaluate_plan, evaluate_data: In its place, an evaluation plan and its clients' folder.
        evaluate_every: Evaluates the rounds whose number is a multiple of this; by default all.
        tensorboard: A folder in which to keep the run's history as TensorBoard's event files.
        metrics_host, metrics_port: Where to answer /healthz and /metrics. Port 0 takes any.
        on_ready: Gets the URL of that port, once it listens.
        on_round: Gets each round's result.
        on_evaluation: Gets each evaluation, on that thread.
        on_warning: Gets a line about each stall, failed try or evaluation. By default it is logged.
        stop: Ends the watch once it is set. A round that is under way is finished first.

    Returns:
        The last committed round.

    Raises:
        UsageError: The goal is below `min_clients`, or the runner cannot reach the run.
        BudgetError: The next round would pass the run's privacy budget.
        ListenError: The address for metrics cannot be used.
    """
    opened = Run.open(run, storage_options)
    health = None if metrics_port is None else Health()
    watcher = Watcher(opened, goal, deadline, options, health=health)
    on_round, on_evaluation = follow(opened, tensorboard, on_warning, on_round, on_evaluation)
    evaluation = (evaluate, evaluate_plan, evaluate_data, evaluate_every)
    loop = EvaluationLoop(opened, *evaluation, options, storage_options, on_evaluation, on_warning)
    with contextlib.ExitStack() as listening, loop.in_background(on_round, stop) as on_round:
        if health and metrics_port is not None:
            on_ready(listening.enter_context(serve_health(health, metrics_host, metrics_port)))
        return watcher.run_rounds(rounds, stop or threading.Event(), on_round, on_warning)


class Watcher:
    """Runs the open round when it is due. Several may watch one run: the commit picks a winner."""

    local_pause, remote_pause = 0.05, 1.0
    listing_share = 0.2
    """A large folder is listed less often, so that listing takes at most this share of the time."""

    def __init__(
        self,
        run: Run,
        goal: int,
        deadline: float | None = None,
        options: BeamOptions = None,
        clock: Callable[[], float] = time.monotonic,
        health: Health | None = None,
    ) -> None:
        self._config = run.config()
        check_goal(run, goal)
        Launcher(options).require_runnable(run.folder)
        self.run, self.goal = run, goal
        self._deadline, self._options, self._clock = deadline, options, clock
        self._seen: dict[str, tuple] = {}
        self._failed_uploads: dict[str, tuple] | None
        self._open(commits.open_round(run))
        self._monitor = RoundMonitor(run, self.round, goal, deadline, health)
        self._uploads = 0

    def run_rounds(
        self,
        rounds: int | None,
        stop: threading.Event,
        on_round: Callable[[RoundResult], None],
        on_warning: Callable[[str], None],
    ) -> int:
        """Returns the last committed round, once `rounds` more are done or `stop` is set."""
        load_server_step(self.run).warm_up()  # While there is nothing else to do.
        first = self.round
        while not stop.is_set() and (rounds is None or self.round < first + rounds):
            if result := self.run_when_due(stop, on_warning):
                on_round(result)
        return self.round - 1

    def run_when_due(
        self, stop: threading.Event, on_warning: Callable[[str], None], retry: bool = True
    ) -> RoundResult | None:
        """Waits for the open round and runs it. Returns `None` if `stop` is set first.

        Without `retry`, it raises any failure but a lack of good uploads.
        """
        shortest = pause = self.local_pause if self.run.folder.is_local else self.remote_pause
        while not stop.is_set():
            began = time.monotonic()
            try:
                self._follow_config()
                if self.due():
                    return self.finish_round()
                self._monitor.health.succeeded()
                self._monitor.waiting(self._clock() - self._opened, self._uploads, on_warning)
                pause = max(shortest, (time.monotonic() - began) / self.listing_share)
                self.wait_for_uploads(stop, min(pause, _LONGEST_PAUSE))
            except (NotReadyError, RoundError, StorageError, JobError) as error:
                if not (retry or isinstance(error, NotReadyError)):
                    raise
                self._monitor.health.failed(error)
                on_warning(str(error))
                if isinstance(error, StorageError | JobError):  # The others wait for new uploads.
                    pause = min(2 * pause, _LONGEST_PAUSE)
                stop.wait(pause)
        return None

    def due(self) -> bool:
        """Whether to call `finish_round` now. It is not if the same uploads have just failed."""
        if self.run.is_committed(self.round):
            return True
        self._seen = list_waiting(self.run, self.round, versions=True)
        self._uploads = count_clients(self._seen)
        self._monitor.health.set(open_round_uploads=self._uploads)
        overdue = self._deadline is not None and self._clock() - self._opened >= self._deadline
        needed = max(self._config.settings.min_clients, 0 if overdue else self.goal)
        return self._uploads >= needed and self._seen != self._failed_uploads

    def finish_round(self) -> RoundResult:
        """Runs the open round, unless a rival has, and opens the next."""
        try:
            result = run_round(self.run.folder, self.round, options=self._options)
        except (NotReadyError, RoundError):
            self._failed_uploads = self._seen
            raise
        self._open(self.round + 1)
        self._monitor.committed(result)
        return result

    def wait_for_uploads(self, stop: threading.Event, seconds: float) -> None:
        stop.wait(seconds)

    def _follow_config(self) -> None:
        """Takes up a change of the run's config, and raises BudgetError if no round is left."""
        config = open_config(self.run, self.round)
        if config != self._config:  # The uploads that failed may be enough now.
            self._config, self._failed_uploads = config, None
            self._monitor.show_config()
        if config.task.noise:
            require_budget(self.run, self.round)

    def _open(self, round: int) -> None:
        self.round, self._opened = round, self._clock()
        self._failed_uploads = None
