"""The HTTP server, on a thread of its own."""

import asyncio
import logging
import threading
from collections.abc import Callable
from typing import Any, Self

from aiohttp import web

from fedbeam.serving.app import ServerState, start_app
from fedbeam.serving.endpoint import Endpoint
from fedbeam.serving.limits import Limits

Routes = Callable[[ServerState], list[web.RouteDef]]
"""Returns a protocol's routes, whose handlers share the given state."""

_LOG = logging.getLogger(__name__)


class DeviceServer:
    """Listens from when it is entered. It gives devices no task unless `state.round` is set."""

    def __init__(
        self,
        routes: Routes,
        endpoint: Endpoint,
        *,
        limits: Limits | None = None,
        on_info: Callable[[str], None] = _LOG.info,
        on_warning: Callable[[str], None] = _LOG.warning,
    ) -> None:
        self.state = ServerState(endpoint, limits or Limits(), on_warning)
        self._routes, self._tls, self._on_info = routes(self.state), endpoint.tls(), on_info

    def __enter__(self) -> Self:
        self._listener = self.state.endpoint.listen()
        self.port: int = self._listener.getsockname()[1]
        self.state.reply_url = self.state.endpoint.reply_url(self.port)
        self.url = self.state.endpoint.local_url(self.port)
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(self._on_loop_error)
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not loop.is_closed():  # The garbage collector reports a task's error, on any thread.
            loop.call_soon_threadsafe(self.state.log.fault, context.get("exception"))

    async def _start(self) -> None:
        self._runner = await start_app(self.state, self._routes)
        assert self._runner.server is not None
        accepting = self.state.connections.accept(self._listener, self._runner.server, self._tls)
        self._accepting = asyncio.create_task(accepting)
        self.state.spawn(self.state.follow_key_file(self._on_info))

    async def _stop(self) -> None:
        self.state.is_stopping = True
        self.state.announce()
        await _cancel(self._accepting)
        self._listener.close()
        await self._runner.cleanup()
        await _cancel(*self.state.tasks)
        await self.state.connections.close()
        self.state.log.finish()


async def _cancel(*tasks: asyncio.Task[None]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
