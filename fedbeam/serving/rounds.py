"""Offers a run's open round to devices, and runs it when it is due."""

import threading
import time
from collections.abc import Callable

from fedbeam.errors import FedbeamError, NotReadyError
from fedbeam.pipelines.watch import Watcher
from fedbeam.runs.history import RoundResult
from fedbeam.serving.inbox import Inbox
from fedbeam.serving.server import DeviceServer

_GLANCE_SECONDS = 0.05
# The inbox says when it is full. Listing finds only deadlines, and what others have stored.
_LOCAL_PAUSE, _REMOTE_PAUSE, _LISTING_TIMES = 0.25, 2.0, 10


def serve_round(
    server: DeviceServer,
    watcher: Watcher,
    task: str,
    stop: threading.Event,
    outlast: Callable[[FedbeamError], bool] = lambda error: False,
    on_open: Callable[[], None] = lambda: None,
) -> RoundResult | None:
    """Returns `None` if `stop` is set first. A failure raises, unless `outlast` says otherwise."""
    run = watcher.run
    shortest = _LOCAL_PAUSE if run.folder.is_local else _REMOTE_PAUSE
    with server.offering(run, watcher.round, task, watcher.goal) as offer:
        inbox = offer.inbox
        inbox.open()
        on_open()
        while not stop.is_set():
            began, was_full = time.monotonic(), inbox.wait_until_full(0)
            try:
                if watcher.due():
                    inbox.shut()
                    return watcher.finish_round()
                if was_full:  # Its uploads fell short, so take more.
                    inbox.open(at_least=1)
            except NotReadyError as error:
                server.on_setback(str(error))
            except FedbeamError as error:
                if not outlast(error):
                    raise
            _wait(inbox, stop, max(shortest, (time.monotonic() - began) * _LISTING_TIMES))
    return None


def _wait(inbox: Inbox, stop: threading.Event, seconds: float) -> None:
    end = time.monotonic() + seconds
    while not stop.is_set() and time.monotonic() < end:
        if inbox.wait_until_full(_GLANCE_SECONDS):
            return
