"""What all of the server's handlers share."""

import dataclasses
from collections.abc import Callable

from aiohttp import web

from fedbeam.clients.addresses import AUTHORITY
from fedbeam.protos import devices_pb2 as pb
from fedbeam.serving.limits import Limits
from fedbeam.serving.offer import Offer


@dataclasses.dataclass
class Desk:
    population: str
    scheme: str
    url: str | None
    limits: Limits
    retry_seconds: float
    on_setback: Callable[[str], None]
    offer: Offer | None = None
    """Another thread replaces it, so a handler reads it once."""

    def own_url(self, request: web.Request) -> str:
        if self.url is not None:
            return self.url
        if not AUTHORITY.fullmatch(host := request.headers.get("Host", "")):
            raise web.HTTPBadRequest(text="The Host header names no host.")
        return f"{self.scheme}://{host}"

    def forwarding(self, request: web.Request) -> pb.ForwardingInfo:
        return pb.ForwardingInfo(target_uri_prefix=self.own_url(request))
