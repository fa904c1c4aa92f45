"""The protocol's second half: a device uploads its update, and submits or aborts it."""

import weakref
from typing import TypeVar

from aiohttp import web

from fedbeam.clients import protocol
from fedbeam.errors import DataError
from fedbeam.protos import devices_pb2 as pb
from fedbeam.serving import bodies
from fedbeam.serving.desk import Desk
from fedbeam.serving.offer import Offer

Found = TypeVar("Found")


class Aggregations:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        # A spool goes with its slot, be it aborted, expired or left behind by its round.
        self._spools: weakref.WeakSet[bodies.Spool] = weakref.WeakSet()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(protocol.START_UPLOAD, self._start_upload),
            web.post(protocol.UPLOAD, self._upload),
            web.post(protocol.SUBMIT, self._submit),
            web.post(protocol.ABORT, self._abort),
        ]

    async def _start_upload(self, request: web.Request) -> web.Response:
        await bodies.read_message(request, pb.Empty, self._desk.limits)
        forwarding, sessions = self._desk.forwarding(request), self._offer(request).sessions
        token, slot = _valid(sessions.start_upload(request.match_info["token"]))
        response = pb.StartAggregationDataUploadResponse(
            aggregation_protocol_forwarding_info=forwarding,
            resource=pb.ByteStreamResource(
                data_upload_forwarding_info=forwarding, resource_name=slot.resource
            ),
            client_token=token,
        )
        metadata = pb.StartAggregationDataUploadMetadata()
        return bodies.reply(protocol.finished_operation(response, metadata))

    async def _upload(self, request: web.Request) -> web.Response:
        gzipped, limits = bodies.is_gzipped(request), self._desk.limits
        offer = _valid(self._desk.offer)
        offer.sessions.drop_expired()
        if len(self._spools) >= limits.waiting_uploads:
            raise web.HTTPTooManyRequests(text="Too many uploads are under way. Try again later.")
        slot = _valid(offer.sessions.use_slot(request.match_info["resource"]))
        self._spools.add(spool := bodies.Spool())
        try:
            limit = offer.inbox.upload_limit
            await bodies.receive(request, spool.write, limit, limits.stall_seconds)
            if gzipped:
                await offer.in_worker(spool.inflate, limit)
        except BaseException:
            self._release(spool)
            raise
        slot.upload = spool
        return bodies.reply(pb.Empty())

    async def _submit(self, request: web.Request) -> web.Response:
        limits = self._desk.limits
        submitted = await bodies.read_message(request, pb.SubmitAggregationResultRequest, limits)
        offer = self._offer(request)
        slot = _valid(offer.sessions.finish(request.match_info["token"]))
        if (spool := slot.upload) is None:
            raise web.HTTPBadRequest(text="No whole upload has arrived for this token.")
        try:
            if submitted.resource_name != slot.resource:
                raise web.HTTPBadRequest(text="This token's upload has another resource name.")
            await offer.in_worker(lambda: offer.inbox.add(spool.read()))
        except DataError as error:
            if not offer.has_told_of_refusal:  # Once, or devices could flood the log.
                offer.has_told_of_refusal = True
                self._desk.on_setback(f"Round {offer.round} refused an upload: {error}.")
            raise web.HTTPBadRequest(text=f"The update is invalid: {error}.") from None
        finally:
            self._release(spool)
        return bodies.reply(pb.Empty())

    async def _abort(self, request: web.Request) -> web.Response:
        await bodies.read_message(request, pb.Empty, self._desk.limits)
        _valid(self._offer(request).sessions.finish(request.match_info["token"]))
        return bodies.reply(pb.Empty())

    def _offer(self, request: web.Request) -> Offer:
        offer = self._desk.offer
        if offer is None or offer.aggregation_id != request.match_info["aggregation"]:
            raise web.HTTPNotFound(text="There is no such aggregation, or its round is closed.")
        return offer

    def _release(self, spool: bodies.Spool) -> None:
        self._spools.discard(spool)
        spool.close()


def _valid(found: Found | None) -> Found:
    if found is None:
        raise web.HTTPUnauthorized(text="The token is unknown, used or expired.")
    return found
