"""Serves a run to its clients, round after round."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable

from aiohttp import web

from fedbeam.clients.addresses import File
from fedbeam.clients.protocol import check_name
from fedbeam.errors import RunError, StorageError, UsageError
from fedbeam.pipelines.evaluate import Evaluate
from fedbeam.pipelines.evaluation_loop import EvaluationLoop, OnEvaluation
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.pipelines.watch import Watcher
from fedbeam.reporting.tensorboard import follow
from fedbeam.runs.history import RoundResult, late_uploads
from fedbeam.runs.run import Run
from fedbeam.serving.app import ServerState
from fedbeam.serving.endpoint import Endpoint
from fedbeam.serving.limits import Limits
from fedbeam.serving.open_round import Inbox, OpenRound
from fedbeam.serving.protocols.model import ModelProtocol
from fedbeam.serving.protocols.secure import plan_routes
from fedbeam.serving.protocols.simple import NEEDS_NAME
from fedbeam.serving.secure_round import STEP_TIMEOUT, CohortSettings, check_size
from fedbeam.serving.server import DeviceServer, Routes
from fedbeam.steps.sources import Source
from fedbeam.storage import Location, StorageOptions, with_options

_LOG = logging.getLogger(__name__)
_STOP_POLL_SECONDS = 0.05


def serve(
    run: Location,
    population: str | None = None,
    goal: int | None = None,
    deadline: float | None = None,
    rounds: int | None = None,
    options: BeamOptions = None,
    *,
    host: str = "localhost",
    port: int = 8080,
    certfile: File = None,
    keyfile: File = None,
    public_url: str | None = None,
    api_key: str | None = None,
    api_key_file: Location | None = None,
    allow_anyone: bool = False,
    task: str | None = None,
    retry: float = 1,
    cohort_size: int | None = None,
    step_timeout: float = STEP_TIMEOUT,
    limits: Limits | None = None,
    evaluate: Evaluate | None = None,
    evaluate_plan: Source | None = None,
    evaluate_data: Location | None = None,
    evaluate_every: int | None = None,
    tensorboard: Location | None = None,
    storage_options: StorageOptions = None,
    on_ready: Callable[[str], None] = lambda url: None,
    on_round: Callable[[RoundResult], None] = lambda result: None,
    on_evaluation: OnEvaluation = lambda evaluation: None,
    on_info: Callable[[str], None] = _LOG.info,
    on_warning: Callable[[str], None] = _LOG.warning,
    stop: threading.Event | None = None,
) -> int:
    """Takes clients' uploads over HTTP, and runs each round when `watch` would.

    Args:
        population: The name that devices ask for. A model run needs none.
        goal: The number of uploads at which a round starts. It is required.
        host, port: Where to listen. Port 0 takes any free one.
        certfile, keyfile: A PEM certificate chain and its key, to serve TLS.
        public_url: The address that replies name, such as a load balancer's.
        api_key: The key that clients must send.
        api_key_file: In its place, a file with a key on each line, and after it maybe a client's
            name. A change to the file takes effect within seconds.
        allow_anyone: Lets a server that others can reach go without a key.
        task: The task's name. By default the population's.
        retry: Devices come back after one to two times this many seconds.
        cohort_size: With secure sums, how many devices mask their inputs together. By default
            the goal, and at most 100.
        step_timeout: For how many seconds each step of a cohort waits for a device.
        limits: What devices may take of the server.
        on_ready: Gets the server's local URL, once it listens.
        on_info: Gets a line about each change to the key file.

    The other arguments are those of `watch`.

    Returns:
        The last committed round, once `rounds` more are done or `stop` is set.

    Raises:
        UsageError: An argument is wrong, or the server would be open to anyone.
        ListenError: The address cannot be used.
    """
    if goal is None:
        raise UsageError("serve needs a goal. Say at how many uploads a round starts, as goal=20.")
    api_key_file = with_options(api_key_file, storage_options)
    endpoint = Endpoint(
        host, port, certfile, keyfile, public_url, api_key, allow_anyone, api_key_file
    )
    opened = Run.open(run, storage_options)
    config = opened.config()
    cohorts = CohortSettings(cohort_size, step_timeout, has_deadline=deadline is not None)
    if cohort_size is not None:
        if not config.is_masked:
            raise UsageError(f"{opened} uses no secure aggregation. Leave out --cohort-size.")
        check_size(cohort_size, config.settings.min_clients)
    routes = _pick_routes(opened, population, retry)
    server = DeviceServer(routes, endpoint, limits=limits, on_info=on_info, on_warning=on_warning)
    task = (population or "") if task is None else check_name("task", task)
    on_round, on_evaluation = follow(opened, tensorboard, on_warning, on_round, on_evaluation)
    evaluation = (evaluate, evaluate_plan, evaluate_data, evaluate_every)
    loop = EvaluationLoop(opened, *evaluation, options, storage_options, on_evaluation, on_warning)
    with loop.in_background(on_round, stop) as on_round, contextlib.ExitStack() as listening:
        # Only once a round is open, so that the first device is not turned away.
        listen = functools.cache(lambda: on_ready(listening.enter_context(server).url))
        watcher = ServingWatcher(
            server, task, opened, goal, deadline, options, cohorts=cohorts, on_open=listen
        )
        with contextlib.closing(watcher):
            return watcher.run_rounds(rounds, stop or threading.Event(), on_round, on_warning)


def _pick_routes(run: Run, population: str | None, retry: float) -> Routes:
    """Returns the protocol for a run's kind of task. Nothing after this asks which it is."""
    settings = run.config().settings
    if settings.model:
        return lambda state: ModelProtocol(state, run).routes()
    if population is None:
        raise UsageError(f"{run} runs a plan, whose devices ask for a name. Give --population.")

    def routes(state: ServerState) -> list[web.RouteDef]:
        if settings.max_participations and not state.keys.have_names:
            raise UsageError(f"{run} {NEEDS_NAME}")
        return plan_routes(population, retry, state)

    return routes


class ServingWatcher(Watcher):
    """A watcher that keeps the open round on a server until it is due. Close it after use."""

    # The inbox says when it is full. Listing finds only deadlines, and what others have stored.
    local_pause, remote_pause, listing_share = 0.25, 2.0, 0.1

    def __init__(
        self,
        server: DeviceServer,
        task: str,
        run: Run,
        goal: int,
        deadline: float | None = None,
        options: BeamOptions = None,
        on_open: Callable[[], None] = lambda: None,
        cohorts: CohortSettings = CohortSettings(),  # noqa: B008
    ) -> None:
        super().__init__(run, goal, deadline, options, health=server.state.health)
        self._state, self._task, self._on_open = server.state, task, on_open
        self._cohorts = cohorts
        self._acknowledged: set[str] = set()

    def due(self) -> bool:
        if self.run.is_committed(self.round):  # Its files may have expired already.
            return True
        if self._state.round and not self._state.round.follow_config():
            self.close()
        inbox = self._inbox()
        was_full = inbox.wait_until_full(0)
        if super().due():
            return True
        if was_full:  # Its uploads fell short, so take more.
            inbox.open(at_least=1)
            self._state.announce()
        return False

    def finish_round(self) -> RoundResult:
        if self._state.round:
            self._state.round.inbox.shut()
        result = super().finish_round()
        self.close()
        acknowledged, self._acknowledged = self._acknowledged, set()
        if result.already_done and acknowledged:
            self._warn_of_late_uploads(result, acknowledged)
        return result

    def wait_for_uploads(self, stop: threading.Event, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not stop.is_set() and time.monotonic() < end:
            if self._inbox().wait_until_full(_STOP_POLL_SECONDS):
                return

    def close(self) -> None:
        """Takes the round off the server, with its download URLs and unsubmitted uploads."""
        round, self._state.round = self._state.round, None
        if round is not None:
            round.close()
            self._acknowledged |= round.inbox.acknowledged

    def _warn_of_late_uploads(self, result: RoundResult, acknowledged: set[str]) -> None:
        """Warns of uploads that were acknowledged here, after another driver listed the round."""
        try:
            late = f"{len(acknowledged.intersection(late_uploads(self.run, result.commit))):,}"
        except (StorageError, RunError):  # Its records have expired, or are out of reach.
            late = "maybe some"
        if late != "0":
            self._state.on_warning(
                f"Another driver ran round {result.round}, so {late} of the {len(acknowledged):,} "
                "uploads that this server acknowledged came late, and will never count. Run no "
                "`round`, `watch` or second `serve` beside it."
            )

    def _inbox(self) -> Inbox:
        if self._state.round is None:
            limits = self._state.limits
            round = OpenRound(self.run, self.round, self._task, self.goal, limits, self._cohorts)
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(round.close)
                round.inbox.open()
                on_failure.pop_all()
            self._state.round = round
            self._state.announce()
            self._on_open()
        return self._state.round.inbox
