"""The HTTP server, on a thread of its own."""

import asyncio
import logging
import threading
from collections.abc import Callable
from typing import Self

from aiohttp import web

from fedbeam.serving.app import ServerState, build_app
from fedbeam.serving.endpoint import BACKLOG, Endpoint
from fedbeam.serving.limits import Limits
from fedbeam.serving.protocols.simple import SimpleProtocol

_LOG = logging.getLogger(__name__)
_SHUTDOWN_SECONDS = 2
_IDLE_SECONDS = 620  # Longer than load balancers keep an idle connection.


class DeviceServer:
    """Listens from when it is entered. It gives devices no task unless `state.round` is set."""

    def __init__(
        self,
        population: str,
        endpoint: Endpoint,
        *,
        limits: Limits | None = None,
        retry_seconds: float = 1,
        on_warning: Callable[[str], None] = _LOG.warning,
    ) -> None:
        self.state = ServerState(endpoint, limits or Limits(), on_warning)
        self._routes = SimpleProtocol(self.state, population, retry_seconds).routes()
        self._tls = endpoint.tls()

    def __enter__(self) -> Self:
        listener = self.state.endpoint.listen()
        self.port = self.state.port = listener.getsockname()[1]
        self.url = self.state.endpoint.local_url(self.port)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

        async def start() -> web.AppRunner:
            runner = web.AppRunner(
                build_app(self.state, self._routes),
                access_log=None,  # URLs hold tokens.
                auto_decompress=False,  # We inflate, with a limit.
                read_bufsize=32 << 10,
                keepalive_timeout=_IDLE_SECONDS,
                shutdown_timeout=_SHUTDOWN_SECONDS,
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
