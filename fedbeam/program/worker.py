"""Runs a program's rounds one after another, while the program goes on."""

import asyncio
import concurrent.futures
import queue
import threading
from collections.abc import Callable
from typing import Any

from fedbeam.errors import ClosedError, RoundError

_POLL_SECONDS = 0.1
_CLOSED = (
    "The FederatedContext was closed before this round was done. "
    "Call computations, and await their results, within its `with` block."
)
_CANCELLED = (
    "A value in this round's state was cancelled before it was computed. "
    "Await it, or the round, before the event loop that computes it ends."
)


class Worker:
    """Runs jobs on a daemon thread. An Executor would keep Python alive while a round waits."""

    def __init__(self) -> None:
        self.stop, self._closing = threading.Event(), threading.Lock()
        self._jobs: queue.SimpleQueue = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="fedbeam-rounds", daemon=True)
        self._thread.start()

    def require_open(self) -> None:
        if self.stop.is_set():
            raise ClosedError(_CLOSED)

    def submit(self, job: Callable[[], Any]) -> concurrent.futures.Future:
        future: concurrent.futures.Future = concurrent.futures.Future()
        with self._closing:  # A job that is queued behind the end would never be answered.
            self.require_open()
            self._jobs.put((job, future))
        return future

    def wait(self, future: concurrent.futures.Future) -> Any:
        """Waits for any future. Raises ClosedError if the worker is closed before it is done."""
        while not concurrent.futures.wait([future], _POLL_SECONDS).done:
            self.require_open()
        return future.result()

    def close(self) -> None:
        with self._closing:
            self.stop.set()
            self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        for job, future in iter(self._jobs.get, None):
            try:
                self.require_open()
                future.set_result(job())
            except (asyncio.CancelledError, concurrent.futures.CancelledError):
                # Passed on as it is, it would look as if whoever awaits the round was cancelled.
                future.set_exception(RoundError(_CANCELLED))
            except BaseException as error:  # Even SystemExit, or every later round would hang.
                future.set_exception(error)
