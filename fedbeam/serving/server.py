"""The HTTP server, on a thread of its own."""

import asyncio
import contextlib
import logging
import resource
import threading
from collections.abc import Callable, Iterator
from typing import Self

from aiohttp import web

from fedbeam.clients import protocol
from fedbeam.errors import UsageError
from fedbeam.runs.run import Run
from fedbeam.serving.application import build_application
from fedbeam.serving.desk import Desk
from fedbeam.serving.endpoint import BACKLOG, Endpoint
from fedbeam.serving.limits import Limits
from fedbeam.serving.offer import Offer

_LOG = logging.getLogger(__name__)
_OPEN_FILES = 65_536
_FAREWELL_SECONDS = 2
_LONGEST_RETRY = 365 * 24 * 3600
_IDLE_SECONDS = 620  # Longer than load balancers keep an idle connection.


class DeviceServer:
    """Listens from when it is entered. It turns devices away unless a round is on offer."""

    def __init__(
        self,
        population: str,
        endpoint: Endpoint | None = None,
        *,
        limits: Limits | None = None,
        retry_seconds: float = 1,
        on_setback: Callable[[str], None] = _LOG.warning,
    ) -> None:
        protocol.check_name("population", population)
        if not (isinstance(retry_seconds, int | float) and 0 <= retry_seconds < _LONGEST_RETRY):
            raise UsageError(
                f"retry_seconds (--retry) is {retry_seconds!r}. "
                "Give a number of seconds, from 0 to less than a year."
            )
        self._endpoint = endpoint or Endpoint()
        self._tls = self._endpoint.tls()
        self.on_setback = on_setback
        self._desk = Desk(
            population, self._endpoint.scheme, None, limits or Limits(), retry_seconds, on_setback
        )

    def __enter__(self) -> Self:
        _allow_many_files()
        listener = self._endpoint.listen()
        self.port: int = listener.getsockname()[1]
        self.url = self._endpoint.local_url(self.port)
        self._desk.url = self._endpoint.reply_url(self.port)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

        async def start() -> web.AppRunner:
            runner = web.AppRunner(
                build_application(self._desk, self._endpoint.api_key),
                access_log=None,  # URLs hold tokens.
                auto_decompress=False,  # We inflate, with a limit.
                read_bufsize=32 << 10,
                keepalive_timeout=_IDLE_SECONDS,
                shutdown_timeout=_FAREWELL_SECONDS,
            )
            await runner.setup()
            await web.SockSite(runner, listener, ssl_context=self._tls, backlog=BACKLOG).start()
            return runner

        self._runner = asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @contextlib.contextmanager
    def offering(self, run: Run, round: int, task: str, goal: int) -> Iterator[Offer]:
        """The round's tokens, download URLs and unsubmitted uploads all end with the block."""
        with contextlib.closing(Offer(run, round, task, goal, self._desk.limits)) as offer:
            self._desk.offer = offer
            try:
                yield offer
            finally:
                self._desk.offer = None


def _allow_many_files() -> None:
    """Each connection and each waiting upload is an open file, and 1,024 is a common default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
