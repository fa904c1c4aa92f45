"""Serves a run to devices, round after round."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable

from fedbeam.clients import protocol
from fedbeam.errors import FedbeamError, JobError, RoundError, StorageError
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.pipelines.watch import Watcher
from fedbeam.runs.history import RoundResult
from fedbeam.runs.run import Run
from fedbeam.serving.endpoint import Endpoint
from fedbeam.serving.limits import Limits
from fedbeam.serving.rounds import serve_round
from fedbeam.serving.server import DeviceServer
from fedbeam.steps.tasks import load_plan
from fedbeam.storage import Location, StorageOptions

_LOG = logging.getLogger(__name__)
_LONGEST_PAUSE = 60


def serve(
    run: Location,
    population: str,
    goal: int,
    deadline: float | None = None,
    rounds: int | None = None,
    options: BeamOptions = None,
    *,
    endpoint: Endpoint | None = None,
    task: str | None = None,
    retry_seconds: float = 1,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    on_ready: Callable[[str], None] = lambda url: None,
    on_round: Callable[[RoundResult], None] = lambda result: None,
    on_setback: Callable[[str], None] = _LOG.warning,
    stop: threading.Event | None = None,
) -> int:
    """Takes devices' uploads, and closes rounds as `watch` does. `on_ready` gets the local URL.

    Returns the last committed round, once `rounds` more are done or `stop` is set.
    """
    server = DeviceServer(
        population, endpoint, limits=limits, retry_seconds=retry_seconds, on_setback=on_setback
    )
    task = population if task is None else protocol.check_name("task", task)
    watcher = Watcher(Run.open(run, storage_options), goal, deadline, options)
    load_plan(watcher.run).runner("server")  # Loading TensorFlow later would stall the devices.
    stopped, first, failures = stop or threading.Event(), watcher.round, 0

    def outlast(error: FedbeamError) -> bool:
        nonlocal failures
        if not isinstance(error, RoundError | StorageError | JobError):
            return False
        on_setback(str(error))
        if not isinstance(error, RoundError):  # That one waits for more uploads instead.
            stopped.wait(min(2**failures, _LONGEST_PAUSE))
            failures += 1
        return True

    @functools.cache
    def listen() -> None:
        """Only once a round is on offer, so that the first device is not turned away."""
        on_ready(listening.enter_context(server).url)

    with contextlib.ExitStack() as listening:
        while not stopped.is_set() and (rounds is None or watcher.round < first + rounds):
            try:
                result = serve_round(server, watcher, task, stopped, outlast, listen)
            except StorageError as error:  # The round could not be put on offer.
                outlast(error)
                continue
            if result is not None:
                failures = 0
                on_round(result)
    return watcher.round - 1
