"""The web application: what its protocols share, and the status of each failure."""

import dataclasses
from collections.abc import Callable, Iterable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from fedbeam.clients.addresses import AUTHORITY
from fedbeam.errors import FedbeamError, RoundClosedError
from fedbeam.serving.endpoint import Endpoint
from fedbeam.serving.limits import Limits
from fedbeam.serving.open_round import OpenRound


@dataclasses.dataclass
class ServerState:
    """What all of the server's handlers share."""

    endpoint: Endpoint
    limits: Limits
    on_warning: Callable[[str], None]
    port: int = 0
    round: OpenRound | None = None
    """Another thread replaces it, so a handler reads it once."""

    def own_url(self, request: web.Request) -> str:
        """Returns the base URL that a reply to this request should name."""
        if url := self.endpoint.reply_url(self.port):
            return url
        host = request.headers.get("Host", "")
        if not AUTHORITY.fullmatch(host):
            raise web.HTTPBadRequest(text="The Host header names no host.")
        return f"{self.endpoint.scheme}://{host}"


def build_app(state: ServerState, routes: Iterable[web.RouteDef]) -> web.Application:
    """Returns an application that serves the routes, and turns their errors into replies."""

    @web.middleware
    async def explain(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPError as refusal:
            status, text = refusal.status, refusal.text
        except RoundClosedError as error:
            status, text = 404, str(error)
        except TimeoutError:
            status, text = 408, "The body stopped arriving."
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
            status, text = 400, "The body was cut off."
        except (FedbeamError, OSError) as error:  # The cause names paths: not for devices.
            state.on_warning(f"A device was told to come back later. {error}")
            status, text = 503, "The server cannot reach its storage. Try again later."
        # Returned, not raised: aiohttp would keep the traceback, and the upload that it holds.
        return web.Response(status=status, text=text)

    app = web.Application(middlewares=[explain])
    app.add_routes(routes)
    return app
