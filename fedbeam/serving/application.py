"""The web application: its routes, its API key, and the status of each failure."""

import hmac

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from fedbeam.clients import protocol
from fedbeam.errors import FedbeamError, RoundClosedError
from fedbeam.serving.aggregations import Aggregations
from fedbeam.serving.assignments import Assignments
from fedbeam.serving.desk import Desk


def build_application(desk: Desk, api_key: str | None) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            # Devices send no header with a download, whose URL is the secret.
            if api_key is not None and request.method != "GET":
                _require_key(request, api_key)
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
            desk.on_setback(f"A device was told to come back later. {error}")
            status, text = 503, "The server cannot reach its storage. Try again later."
        # Returned, not raised: aiohttp would keep the traceback, and the upload that it holds.
        return web.Response(status=status, text=text)

    application = web.Application(middlewares=[guard])
    application.add_routes([*Assignments(desk).routes(), *Aggregations(desk).routes()])
    return application


def _require_key(request: web.Request, api_key: str) -> None:
    given = request.headers.get(protocol.API_KEY_HEADER, "")
    if not (given.isascii() and hmac.compare_digest(given, api_key)):
        raise web.HTTPUnauthorized(text=f"The {protocol.API_KEY_HEADER} is missing or wrong.")
