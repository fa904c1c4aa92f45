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
    """A daemon thread of jobs. An Executor would keep Python alive while a round waits."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self._jobs: queue.SimpleQueue = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="fedbeam-rounds", daemon=True)
        self._thread.start()

    def require_open(self) -> None:
        if self.stop.is_set():
            raise ClosedError(_CLOSED)

    def submit(self, job: Callable[[], Any]) -> concurrent.futures.Future:
        self.require_open()
        future: concurrent.futures.Future = concurrent.futures.Future()
        self._jobs.put((job, future))
        return future

    def wait(self, future: concurrent.futures.Future) -> Any:
        """Returns a result from elsewhere, or raises if the worker is closed before it comes."""
        while not concurrent.futures.wait([future], _POLL_SECONDS).done:
            self.require_open()
        return future.result()

    def close(self) -> None:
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
            except Exception as error:
                future.set_exception(error)
