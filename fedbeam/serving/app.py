"""The web application: what its protocols share, and the reply and log line for each failure."""

import asyncio
import contextlib
import functools
import logging
import os
import re
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError, RawRequestMessage
from aiohttp.typedefs import Handler

from fedbeam.clients import protocol
from fedbeam.clients.addresses import AUTHORITY, is_loopback
from fedbeam.clients.keys import ApiKeys
from fedbeam.errors import FedbeamError, RoundClosedError, UnavailableError
from fedbeam.reporting.health import HEALTH, METRICS, Health, Reply
from fedbeam.serving import bodies
from fedbeam.serving.connections import Connection, Connections
from fedbeam.serving.endpoint import Endpoint
from fedbeam.serving.limits import Limits
from fedbeam.serving.open_round import OpenRound

DOWNLOADS = "/files/"
"""Routes below this path take no key, as their URL is the secret."""

_SHUTDOWN_SECONDS = 2
_KEY_POLL_SECONDS = 0.5
_IDLE_SECONDS = 620  # Longer than load balancers keep an idle connection.
_QUIET_SECONDS = 60
_TOKEN = re.compile(r"[0-9a-f]{40,}")
_PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Real-IP")
_BROKEN_REQUEST = (ConnectionError, HttpProcessingError, web.RequestPayloadError)


class ServerLog(logging.Handler):
    """Passes on the warnings that devices can cause: each kind once a minute, with no secret."""

    def __init__(self, on_warning: Callable[[str], None], keys: ApiKeys, health: Health) -> None:
        super().__init__(logging.WARNING)
        self._on_warning, self._keys, self._health = on_warning, keys, health
        self._repeats: dict[str, tuple[int, str]] = {}

    def warn(self, kind: str, line: str) -> None:
        if kind in self._repeats:
            self._repeats[kind] = (self._repeats[kind][0] + 1, line)
            return
        self._repeats[kind] = (0, line)
        asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._tell_repeats, kind)
        self._on_warning(self._without_secrets(line))

    def fault(self, error: BaseException | None) -> None:
        """Warns of an error that nothing expected, and of where it was raised."""
        if error is None or isinstance(error, _BROKEN_REQUEST):
            return
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        where = ", ".join(f"{os.path.basename(each.filename)}:{each.lineno}" for each in frames)
        kind = f"{type(error).__name__} at {where}"
        self._health.request_failed("request")
        self.warn(
            kind, f"A request failed with status 500, because of a bug in fedbeam. {kind}: {error}"
        )

    def emit(self, record: logging.LogRecord) -> None:
        self.fault(record.exc_info[1] if record.exc_info else None)

    def finish(self) -> None:
        for kind in list(self._repeats):
            self._tell_repeats(kind)

    def _tell_repeats(self, kind: str) -> None:
        count, line = self._repeats.pop(kind, (0, ""))
        if count:
            self._on_warning(f"{count:,} more like this: {self._without_secrets(line)}")

    def _without_secrets(self, line: str) -> str:
        for key in self._keys:
            line = line.replace(key, "***")
        return " ".join(_TOKEN.sub("***", line).split())[:1000]


class ServerState:
    """What all of the server's handlers share."""

    def __init__(
        self, endpoint: Endpoint, limits: Limits, on_warning: Callable[[str], None]
    ) -> None:
        self.endpoint, self.limits, self.on_warning = endpoint, limits, on_warning
        self.keys, self.health = ApiKeys(endpoint.api_key, endpoint.api_key_file), Health()
        self.log = ServerLog(on_warning, self.keys, self.health)
        self.connections = Connections(limits)
        self.reply_url: str | None = None
        self.round: OpenRound | None = None
        """Another thread replaces it, so a handler reads it once."""
        self.is_stopping = False
        self.loop: asyncio.AbstractEventLoop | None = None
        self.tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs a coroutine until it ends, or the server does."""
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)

    def report_invalid(self, round: OpenRound, reason: str) -> None:
        """Counts and logs an upload that failed a check."""
        self.health.rejected(reason)
        self.log.warn("invalid", f"Round {round.number} refused an upload: {reason}.")

    def announce(self) -> None:
        """Wakes the handlers that are in `wait_for_change`. Any thread may call it."""
        if self.loop is not None and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self._wake)

    async def wait_for_change(self, seconds: float) -> None:
        """Returns when a round opens or the server stops, or else after that long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def client(self, request: web.BaseRequest) -> str | None:
        """Returns the name that the request's key is tied to, if any. A wrong key raises 401."""
        if not self.keys.are_required:
            return None
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        own = request.headers.get(protocol.API_KEY_HEADER)
        try:
            return self.keys.client(own or (bearer.strip() if scheme.lower() == "bearer" else ""))
        except KeyError:
            self.health.refused_keys.inc()
            self.log.warn("key", f"Refused a missing or wrong key, from {request.remote}.")
            raise web.HTTPUnauthorized(
                text="The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, "
                f"or in {protocol.API_KEY_HEADER}."
            ) from None

    async def follow_key_file(self, on_info: Callable[[str], None]) -> None:
        """Takes up each change to the key file, until it is cancelled."""
        while self.keys.file is not None:
            await asyncio.sleep(_KEY_POLL_SECONDS)
            if (problems := await asyncio.to_thread(self.keys.refresh)) is not None:
                if problems:
                    more = f" Other bad lines: {len(problems) - 1:,}." if problems[1:] else ""
                    self.on_warning(problems[0] + more)
                on_info(f"The key file changed. Keys in use: {len(self.keys):,}.")

    def connection(self, request: web.BaseRequest) -> Connection:
        return self.connections[request.protocol]

    async def read_message(self, request: web.Request, kind: type[bodies.Kind]) -> bodies.Kind:
        connection, limit = self.connection(request), self.limits.message_bytes
        return await bodies.read_message(request, connection, kind, limit)

    def own_url(self, request: web.Request) -> str:
        """Returns the base URL that a reply to this request should name."""
        if self.reply_url:
            return self.reply_url
        host = request.headers.get("Host", "")
        if not AUTHORITY.fullmatch(host):
            raise web.HTTPBadRequest(text="The Host header names no host.")
        return f"{self.endpoint.scheme}://{host}"


async def start_app(state: ServerState, routes: Iterable[web.RouteDef]) -> web.AppRunner:
    """Returns a runner whose `server` makes the protocol for a connection."""
    app = web.Application()
    state.loop = asyncio.get_running_loop()
    app.router.add_get(HEALTH, functools.partial(_page, state.health.check))
    for each in (web.get(METRICS, functools.partial(_page, state.health.scrape)), *routes):
        checked = functools.partial(_with_key, state, each.handler)
        handler = each.handler if each.path.startswith(DOWNLOADS) else checked
        app.add_routes([web.route(each.method, each.path, handler, **each.kwargs)])
    # aiohttp's own logger would quote each malformed request, tokens and all.
    logger = logging.Logger(__name__)
    logger.addHandler(state.log)
    runner = web.AppRunner(
        app,
        logger=logger,
        access_log=None,
        auto_decompress=False,  # We inflate, with a limit.
        read_bufsize=32 << 10,
        max_headers=64,
        max_field_size=4096,
        keepalive_timeout=_IDLE_SECONDS,
        shutdown_timeout=_SHUTDOWN_SECONDS,
    )
    await runner.setup()
    assert runner.server is not None
    route, new_request = runner.server.request_handler, runner.server.request_factory
    runner.server.request_factory = lambda head, *rest: new_request(_without_host(head), *rest)
    # A middleware would come too late: aiohttp fails on a malformed Expect header before those.
    runner.server.request_handler = lambda request: _answer(state, route, request)
    return runner


async def _with_key(
    state: ServerState, handler: Handler, request: web.Request
) -> web.StreamResponse:
    state.client(request)
    return await handler(request)


async def _page(read: Callable[[], Reply], _: web.Request) -> web.Response:
    status, content_type, body = read()
    return web.Response(status=status, body=body, headers={"Content-Type": content_type})


def _without_host(head: RawRequestMessage) -> RawRequestMessage:
    """Returns the head with a bare path as its target. aiohttp hangs on a malformed host."""
    return head._replace(url=head.url.relative()) if head.url.is_absolute() else head


async def _answer(
    state: ServerState,
    route: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
    request: web.BaseRequest,
) -> web.StreamResponse:
    connection = state.connection(request)
    connection.begin_request()
    try:
        _check_headers(state.endpoint, request)
        response = await route(request)
    except Exception as error:
        # Returned, not raised: aiohttp would keep the traceback, and the upload that it holds.
        status, text = _explain(state, error)
        body = text.encode(errors="replace")
        response = web.Response(
            status=status, body=body, content_type="text/plain", charset="utf-8"
        )
        if status == web.HTTPUnauthorized.status_code:
            response.headers["WWW-Authenticate"] = "Bearer"
    connection.wait_for_device()
    if state.connections.is_crowded:  # Otherwise occasional requests would keep it open.
        response.force_close()
    return response


def _check_headers(endpoint: Endpoint, request: web.BaseRequest) -> None:
    if request.headers.get("Expect", "").lower() not in ("", "100-continue"):
        raise web.HTTPExpectationFailed(text="The only Expect header allowed is 100-continue.")
    if endpoint.is_local_only and request.path != HEALTH:
        host = AUTHORITY.fullmatch(request.headers.get("Host", "localhost"))
        is_forwarded = any(name in request.headers for name in _PROXY_HEADERS)
        if is_forwarded or not (host and is_loopback(host[1].strip("[]"))):
            raise web.HTTPForbidden(
                text="This server has no API key, so it serves only its own machine. "
                "Start it with --api-key-file or --allow-anyone."
            )


def _explain(state: ServerState, error: Exception) -> tuple[int, str]:
    """Returns the status and text of the reply to a failed request."""
    if isinstance(error, web.HTTPError):
        return error.status, error.text or ""
    if isinstance(error, RoundClosedError):
        return 404, str(error)
    if isinstance(error, UnavailableError):
        return 429, f"{error} Try again later."
    if isinstance(error, TimeoutError):
        return 408, "The body stopped arriving."
    if isinstance(error, _BROKEN_REQUEST):
        return 400, "The body was cut off."
    if isinstance(error, FedbeamError | OSError):  # The cause names paths: not for devices.
        state.health.request_failed("storage")
        state.log.warn("storage", f"A device was told to come back later. {error}")
        return 503, "The server cannot reach its storage. Try again later."
    state.log.fault(error)
    return 500, "The server failed. Its log says why."
