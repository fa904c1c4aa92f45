"""A model run's protocol: get the model, and put the new weights.

It keeps nothing about a client. The stored upload is the record of what a client sent, so a repeat
gets the first answer after a restart too, and from any server of the run.
"""

import asyncio
import contextlib
import hashlib
import re
import time
from collections.abc import AsyncIterator, Callable

from aiohttp import web

from fedbeam.clients import protocol
from fedbeam.clients.exchanges import read_rejection
from fedbeam.errors import DataError, MissingFileError, RoundClosedError, UsageError
from fedbeam.runs import paths, records
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import check_client_name, client_name
from fedbeam.serving import bodies
from fedbeam.serving.app import ServerState
from fedbeam.serving.open_round import OpenRound

WAIT_SECONDS = 30.0

_NUMBER = re.compile(r"[0-9]{1,9}")
_CROWD_POLL_SECONDS = 1.0
_TURN_SECONDS, _SMALL_BYTES = 0.25, 256 << 10
_NO_STORE = {"Cache-Control": "no-store"}


class ModelProtocol:
    """The handlers of the protocol's calls. Only the event loop's thread runs them."""

    def __init__(self, state: ServerState, run: Run) -> None:
        self._state, self._run = state, run
        self._reading = asyncio.Semaphore(2)  # Each holds a whole stored upload.
        self._turns = asyncio.Semaphore(8 if run.folder.is_local else 32)

    def routes(self) -> list[web.RouteDef]:
        # A name may hold braces, which aiohttp's own pattern leaves out.
        upload = protocol.MODEL_UPLOAD.replace("{client}", "{client:.+}")
        return [
            web.get(protocol.MODEL, self._get_model, allow_head=False),
            web.get(protocol.MODEL_CONFIG, self._get_config),
            web.put(upload, self._put_upload),
            web.get(upload, self._get_verdict),
            web.post(protocol.CHECK_IN.replace("{population}", "{population:.+}"), _refuse_device),
        ]

    async def _get_model(self, request: web.Request) -> web.StreamResponse:
        after = request.query.get("after")
        last = -1 if after is None else _number(after, "after")
        round = await self._wait_for_round(last, request.query.get("id"))
        if round is None and after is not None:
            return web.Response(status=204, headers=_NO_STORE)
        round = round or self._any_round()
        self._state.client(request)  # Its key may have been withdrawn while it waited.
        headers = {
            "Content-Type": protocol.OCTETS,
            protocol.ROUND_HEADER: str(round.number),
            protocol.ROUND_ID_HEADER: round.id,
        }
        data = await round.read_file(paths.CLIENT_INIT, gzipped=False)
        connection = self._state.connection(request)
        return await bodies.send(request, connection, data, headers | _NO_STORE)

    async def _get_config(self, _: web.Request) -> web.Response:
        round = await self._current_round()
        data = await round.read_file(paths.PLAN, gzipped=False)
        return web.Response(body=data, content_type="application/json", headers=_NO_STORE)

    async def _wait_for_round(self, after: int, id: str | None = None) -> OpenRound | None:
        """Returns a later round or one of another id, once it takes uploads.

        A crowded server cuts the wait short.
        """
        state, end = self._state, time.monotonic() + WAIT_SECONDS
        while True:
            round = state.round
            if round and round.inbox.has_room and (round.number > after or (id and id != round.id)):
                return round
            left = end - time.monotonic()
            if left <= 0 or state.is_stopping or state.connections.is_crowded:
                return None
            await state.wait_for_change(min(left, _CROWD_POLL_SECONDS))

    async def _current_round(self) -> OpenRound:
        """Returns the round, even if it is full. Between two rounds, it waits for the next."""
        return self._state.round or await self._wait_for_round(-1) or self._any_round()

    def _any_round(self) -> OpenRound:
        if (round := self._state.round) is None:
            raise web.HTTPServiceUnavailable(text="No round is open. Try again later.")
        return round

    async def _put_upload(self, request: web.Request) -> web.Response:
        number, name = self._upload_in_path(request)
        bodies.is_gzipped(request)  # This refuses other encodings. The round itself gunzips.
        round = await self._current_round()
        if refusal := _refusal(round, number, name, request.headers.get(protocol.ROUND_ID_HEADER)):
            await self._require_repeat(request, number, name, round.upload_limit, refusal)
        else:
            await self._store(request, round, name)
        return web.Response(status=201, text=f"Stored for round {number}.")

    async def _store(self, request: web.Request, round: OpenRound, name: str) -> None:
        connection, spool = self._state.connection(request), round.spools.new()
        try:
            async with self._turn(request) as keep_turn:
                await bodies.receive(request, connection, spool.write, round.upload_limit)
                keep_turn()
                spool.wait_for_server()
                await round.in_worker(lambda: round.accept(name, spool.read()))
        except RoundClosedError as error:
            await bodies.receive(request, connection, len, round.upload_limit)
            raise web.HTTPConflict(text=str(error)) from None
        except DataError as error:
            self._state.report_invalid(round, str(error))
            raise web.HTTPBadRequest(text=f"The upload is invalid: {error}.") from None
        finally:
            spool.release()

    @contextlib.asynccontextmanager
    async def _turn(self, request: web.Request) -> AsyncIterator[Callable[[], None]]:
        """Lets only a few large uploads arrive at a time, so that their spools fit in memory.

        A slow upload continues, but after a moment it lets the next one start. To prevent that once
        the body has arrived, call the function that this yields.
        """
        with contextlib.ExitStack() as turn:
            if (request.content_length or 0) > _SMALL_BYTES:
                await self._turns.acquire()
                turn.callback(self._turns.release)
            timer = asyncio.get_running_loop().call_later(_TURN_SECONDS, turn.close)
            turn.callback(timer.cancel)
            yield timer.cancel

    async def _require_repeat(
        self, request: web.Request, number: int, name: str, limit: int, refusal: str
    ) -> None:
        """Raises 409 unless the body is the stored upload, whose reply must have been lost.

        It reads the body either way, as most clients cannot take a reply while they still send.
        """
        sent = hashlib.sha256()
        await bodies.receive(request, self._state.connection(request), sent.update, limit)
        if await self._stored_hash(number, name) != sent.hexdigest():
            raise web.HTTPConflict(text=refusal)

    async def _get_verdict(self, request: web.Request) -> web.Response:
        """Says whether a client has uploaded and, given the upload's hash, why it was rejected."""
        number, name = self._upload_in_path(request)
        if not await asyncio.to_thread(self._run.uploads(number).exists, name):
            raise web.HTTPNotFound(text=f"Round {number} has no upload from this client.")
        proof = request.query.get("sha256")
        reason = proof and await asyncio.to_thread(
            read_rejection, self._run, number, client_name(name)
        )
        if reason and await self._stored_hash(number, name) == proof:
            return web.json_response({"rejected": reason}, headers=_NO_STORE)
        return web.json_response({}, headers=_NO_STORE)

    async def _stored_hash(self, number: int, name: str) -> str | None:
        folder = self._run.uploads(number)
        async with self._reading:
            try:
                return await asyncio.to_thread(lambda: records.sha256(folder.read(name)))
            except MissingFileError:
                return None

    def _upload_in_path(self, request: web.Request) -> tuple[int, str]:
        """Returns the round and the file name that a request means, if its key allows them."""
        try:
            client = check_client_name(request.match_info["client"])
        except UsageError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        own = self._state.client(request)
        if own != client and (own or self._state.keys.is_taken(client)):
            self._state.health.refused_keys.inc()
            self._state.log.warn(
                "name", f"Refused a key under another name, from {request.remote}."
            )
            raise web.HTTPForbidden(
                text=f"This key may upload only as {own}."
                if own
                else "That name has a key of its own."
            )
        return _number(request.match_info["round"], "The round"), client + protocol.MODEL_SUFFIX


def _refusal(round: OpenRound, number: int, name: str, round_id: str | None) -> str | None:
    """Returns why the round takes no new upload under this name, if it takes none."""
    if round.number != number:
        return f"Round {number} is {'closed' if number < round.number else 'not open yet'}."
    if round_id not in (None, round.id):
        return f"Round {number} has other files now. Get the model again."
    if round.inbox.has(name):
        return f"Round {number} has another upload from this client."
    return None if round.inbox.has_room else f"Round {number} is full."


async def _refuse_device(_: web.Request) -> web.Response:
    raise web.HTTPBadRequest(text="This is a model run, whose clients take --train and --name.")


def _number(text: str, what: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise web.HTTPBadRequest(text=f"{what} must be a round's number, such as 7.")
    return int(text)
