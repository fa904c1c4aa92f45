"""The Federated Compute protocol with simple aggregation.

A device checks in, gets a task, downloads its files, uploads its update and submits it. It repeats
any call whose reply it did not get, so a repeat gets the first answer and changes nothing.

Tokens are signed, not stored. A device that holds one therefore takes no room from the others.
"""

import asyncio
import dataclasses
import re

import cachetools
from aiohttp import web

from fedbeam.clients import protocol
from fedbeam.errors import DataError, RoundClosedError, StorageError, UsageError
from fedbeam.protos import devices_pb2 as pb
from fedbeam.runs import paths
from fedbeam.serving import bodies, tokens
from fedbeam.serving.app import ServerState
from fedbeam.serving.open_round import Inbox, OpenRound, upload_name
from fedbeam.serving.spools import Spool

NEEDS_NAME = (
    "has --max-participations, and can count a device only by the name of its key. Write each "
    "line of the --api-key-file as KEY NAME."
)

_DOWNLOAD = "/files/{key}/{form:plain|gzip}/{name:.+}"
_LONGEST_RETRY = 365 * 24 * 3600
_ASSIGNMENT_SECONDS = 600
_SESSION = re.compile(r"[!-~]{1,256}")
_CLOSED = "There is no such aggregation, or its round is closed."


@dataclasses.dataclass
class _Slot:
    """What has become of one device's upload. It outlives its round, to answer repeats."""

    id: str
    """The round's id and a digest of the session, as each of the device's tokens begins."""
    name: str
    inbox: Inbox
    upload_limit: int
    client: str | None = None
    """The name that the device's key is tied to. All of that client's slots share one file."""
    has_written: bool = False
    checksum: int | None = None
    spool: Spool | None = None
    refusal: tuple[type[web.HTTPError], str] | None = None
    """The answer to every submit, once the upload can no longer count."""
    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)

    @property
    def wants_upload(self) -> bool:
        is_waiting = self.spool is not None and self.spool.is_kept
        return not (is_waiting or self.refusal or self.inbox.has(self.name))

    @property
    def owns_file(self) -> bool:
        return self.client is None or self.has_written

    def release(self) -> None:
        if self.spool is not None:
            self.spool.release()
        self.spool = None


class SimpleProtocol:
    """The handlers of the protocol's calls. Only the event loop's thread runs them."""

    def __init__(
        self, state: ServerState, signer: tokens.Signer, population: str, retry_seconds: float
    ) -> None:
        if not (isinstance(retry_seconds, int | float) and 0 <= retry_seconds < _LONGEST_RETRY):
            raise UsageError(
                f"retry_seconds (--retry) is {retry_seconds!r}. "
                "Give a number of seconds, from 0 to less than a year."
            )
        self._state = state
        self._population = protocol.check_name("population", population)
        self._retry_window = protocol.retry_window(retry_seconds)
        self._signer = signer
        self._assignments: cachetools.TTLCache[str, pb.TaskAssignment]
        self._assignments = cachetools.TTLCache(state.limits.sessions, _ASSIGNMENT_SECONDS)
        self._slots: cachetools.LRUCache[str, _Slot] = cachetools.LRUCache(state.limits.sessions)

    def routes(self) -> list[web.RouteDef]:
        calls = {
            protocol.CHECK_IN: self._check_in,
            protocol.REPORT_ELIGIBILITY: self._report,
            protocol.START_TASK: self._start_task,
            protocol.START_TASKS: self._start_tasks,
            protocol.REPORT_TASK: self._report,
            protocol.START_UPLOAD: self._start_upload,
            protocol.UPLOAD: self._upload,
            protocol.SUBMIT: self._submit,
            protocol.ABORT: self._abort,
        }
        # Devices send no key with a download, whose URL is the secret.
        routes = [web.get(_DOWNLOAD, self._download, allow_head=False)]
        for path, call in calls.items():
            # A proxy may have decoded the slashes of a population's name.
            pattern = path.replace("{population}", "{population:.+}")
            routes.append(web.post(pattern, call))
        return routes

    async def _check_in(self, request: web.Request) -> web.Response:
        await self._read(request, pb.EligibilityEvalTaskRequest)
        response = pb.EligibilityEvalTaskResponse(
            task_assignment_forwarding_info=self._forwarding(request),
            session_id=tokens.new_token(),
            no_eligibility_eval_configured=pb.Empty(),
            retry_window_if_accepted=self._retry_window,
            retry_window_if_rejected=self._retry_window,
        )
        return bodies.reply(response)

    async def _report(self, request: web.Request) -> web.Response:
        await self._read(request, pb.Empty)
        return bodies.reply(pb.Empty())

    async def _start_task(self, request: web.Request) -> web.Response:
        asked = await self._read(request, pb.StartTaskAssignmentRequest)
        if task := self._assign(request, asked.resource_capabilities, wanted=[]):
            response = pb.StartTaskAssignmentResponse(task_assignment=task)
        else:
            response = pb.StartTaskAssignmentResponse(rejection_info=pb.Empty())
        return bodies.reply(protocol.finished_operation(response, pb.StartTaskAssignmentMetadata()))

    async def _start_tasks(self, request: web.Request) -> web.Response:
        asked = await self._read(request, pb.PerformMultipleTaskAssignmentsRequest)
        task = self._assign(request, asked.resource_capabilities, list(asked.task_names))
        tasks = [task] if task else []
        return bodies.reply(pb.PerformMultipleTaskAssignmentsResponse(task_assignments=tasks))

    async def _download(self, request: web.Request) -> web.StreamResponse:
        round, name = self._state.round, request.match_info["name"]
        round_id = self._signer.subject("files", request.match_info["key"])
        if not (round and round.id == round_id and round.has_file(name)):
            raise web.HTTPNotFound(text="The open round has no such file.")
        gzipped = request.match_info["form"] == "gzip"
        kind = protocol.PROTOBUF if name == paths.PLAN else protocol.OCTETS
        headers = {
            "Content-Type": kind + (protocol.GZIP_SUFFIX if gzipped else ""),
            protocol.PHASE_HEADER: round.config.settings.phase,
        }
        data = await round.read_file(name, gzipped)
        return await bodies.send(request, self._state.connection(request), data, headers)

    async def _start_upload(self, request: web.Request) -> web.Response:
        await self._read(request, pb.Empty)
        slot, forwarding = self._slot_in_path(request, "authorization"), self._forwarding(request)
        response = pb.StartAggregationDataUploadResponse(
            aggregation_protocol_forwarding_info=forwarding,
            resource=pb.ByteStreamResource(
                data_upload_forwarding_info=forwarding,
                resource_name=self._signer.sign("resource", slot.id),
            ),
            client_token=self._signer.sign("client", slot.id),
        )
        metadata = pb.StartAggregationDataUploadMetadata()
        return bodies.reply(protocol.finished_operation(response, metadata))

    async def _upload(self, request: web.Request) -> web.Response:
        slot = self._slot(request, self._signer.subject("resource", request.match_info["resource"]))
        if slot is None:
            tokens.refuse()
        if slot.wants_upload and (round := self._open_round(slot.id)):
            checksum = await self._receive_upload(request, round, slot)
        elif slot.checksum is None:
            tokens.refuse()
        else:  # A repeat, whose bytes are only compared.
            connection = self._state.connection(request)
            checksum = await bodies.checksum(request, connection, slot.upload_limit)
        if checksum != slot.checksum:
            tokens.refuse()
        return bodies.reply(pb.Empty())

    async def _receive_upload(self, request: web.Request, round: OpenRound, slot: _Slot) -> int:
        """Returns the body's checksum. Of two tries that run at once, the first to end is kept."""
        connection, limit = self._state.connection(request), round.upload_limit
        spool = round.spools.new()
        try:
            checksum = await bodies.spool_upload(request, connection, round, spool, limit)
            spool.wait_for_device()
            if slot.wants_upload:
                slot.spool, slot.checksum = spool, checksum
                self._slots[slot.id] = slot  # A long upload may have outlasted its entry.
        except RoundClosedError:
            tokens.refuse()
        finally:
            if slot.spool is not spool:
                spool.release()
        return checksum

    async def _submit(self, request: web.Request) -> web.Response:
        submitted = await self._read(request, pb.SubmitAggregationResultRequest)
        round = self._state.round
        if round and round.inbox.has(upload_name(request.match_info["token"])):
            return bodies.reply(pb.Empty())  # This needs no slot, so it holds after a restart too.
        slot = self._slot_in_path(request, "client")
        if submitted.resource_name != self._signer.sign("resource", slot.id):
            raise web.HTTPBadRequest(text="This token's upload has another resource name.")
        async with slot.lock:
            if not (slot.refusal or (slot.owns_file and slot.inbox.has(slot.name))):
                await self._store(slot)
        if slot.refusal:
            kind, text = slot.refusal
            raise kind(text=text)
        return bodies.reply(pb.Empty())

    async def _store(self, slot: _Slot) -> None:
        """Stores a slot's upload or sets its refusal. If this raises, a repeat tries again."""
        round, spool = self._open_round(slot.id), slot.spool
        refusal: tuple[type[web.HTTPError], str] | None = None
        if round is None:
            refusal = (web.HTTPNotFound, _CLOSED)
        elif spool is None:
            raise web.HTTPBadRequest(text="No whole upload has arrived for this token.")
        elif not spool.is_kept:
            refusal = (web.HTTPUnauthorized, "The upload waited too long for its submit.")
        else:
            spool.wait_for_server()
            try:
                await round.in_worker(lambda: round.accept(slot.name, spool.read()))
                slot.has_written = True
            except StorageError:  # The write may have landed.
                slot.has_written = True
                raise
            except RoundClosedError as error:
                refusal = (web.HTTPNotFound, str(error))
            except DataError as error:
                self._state.report_invalid(round, str(error))
                refusal = (web.HTTPBadRequest, f"The update is invalid: {error}.")
            finally:
                spool.wait_for_device()
        if refusal and not (slot.owns_file and await slot.inbox.find(slot.name)):
            slot.refusal = refusal
        slot.release()

    async def _abort(self, request: web.Request) -> web.Response:
        await self._read(request, pb.Empty)
        slot = self._slot_in_path(request, "client")
        async with slot.lock:
            if slot.owns_file and await slot.inbox.find(slot.name):
                tokens.refuse()
            slot.refusal = slot.refusal or (web.HTTPUnauthorized, tokens.BAD_TOKEN)
            slot.release()
        return bodies.reply(pb.Empty())

    def _assign(
        self, request: web.Request, abilities: pb.ResourceCapabilities, wanted: list[str]
    ) -> pb.TaskAssignment | None:
        round, session = self._state.round, request.match_info["session"]
        if not _SESSION.fullmatch(session):
            raise web.HTTPBadRequest(text="The session id is malformed.")
        task, client = self._assignments.get(session), self._state.client(request)
        if round and client is None and round.participants.limit:
            raise web.HTTPForbidden(text=f"This key has no name. The run {NEEDS_NAME}")
        if task is None and round and round.has_place_for(client):
            task = self._assignments[session] = self._new_assignment(request, round, abilities)
        return task if task and (not wanted or task.task_name in wanted) else None

    def _new_assignment(
        self, request: web.Request, round: OpenRound, abilities: pb.ResourceCapabilities
    ) -> pb.TaskAssignment:
        session = request.match_info["session"]
        form = "gzip" if protocol.GZIP in abilities.supported_compression_formats else "plain"
        key = self._signer.sign("files", round.id)
        files = f"{self._state.own_url(request)}/files/{key}/{form}"
        init = pb.Resource(inline_resource=pb.Resource.InlineResource())
        if round.has_file(paths.CLIENT_INIT):
            init = pb.Resource(uri=f"{files}/{paths.CLIENT_INIT}")
        slices = f"{files}/{paths.SLICES}/{{served_at_id}}/{{key_base10}}"
        return pb.TaskAssignment(
            aggregation_data_forwarding_info=self._forwarding(request),
            aggregation_id=round.id,
            init_checkpoint=init,
            plan=pb.Resource(uri=f"{files}/{paths.PLAN}"),
            session_id=session,
            authorization_token=self._signer.sign(
                "authorization", round.id + tokens.digest(session)
            ),
            task_name=round.task,
            federated_select_uri_info=pb.FederatedSelectUriInfo(uri_template=slices),
            aggregation_info=None if round.secure else pb.Empty(),
            secure_aggregation_info=round.secure.promise if round.secure else None,
        )

    async def _read(self, request: web.Request, kind: type[bodies.Kind]) -> bodies.Kind:
        if request.match_info.get("population", self._population) != self._population:
            raise web.HTTPNotFound(text="This server has no such population.")
        return await self._state.read_message(request, kind)

    def _forwarding(self, request: web.Request) -> pb.ForwardingInfo:
        return pb.ForwardingInfo(target_uri_prefix=self._state.own_url(request))

    def _open_round(self, id: str) -> OpenRound | None:
        """Returns the round that a slot's id or an aggregation id names, if it is open."""
        round = self._state.round
        return round if round and id.startswith(round.id) else None

    def _slot(self, request: web.Request, id: str | None) -> _Slot | None:
        """Returns the slot of a valid token, unless its round closed before it was first used."""
        client = self._state.client(request)
        if id and id not in self._slots and (round := self._open_round(id)):
            if round.secure:
                raise web.HTTPBadRequest(
                    text="This task takes no upload in the clear. Use secure aggregation."
                )
            name = upload_name(self._signer.sign("client", id), client)
            self._slots[id] = _Slot(id, name, round.inbox, round.upload_limit, client)
        slot = self._slots.get(id or "")
        return slot if slot and slot.client == client else None

    def _slot_in_path(self, request: web.Request, purpose: str) -> _Slot:
        aggregation = request.match_info["aggregation"]
        slot = self._slot(request, self._signer.subject(purpose, request.match_info["token"]))
        if slot and slot.id == aggregation + slot.id[-tokens.TOKEN_DIGITS :]:
            return slot
        if self._open_round(aggregation):
            tokens.refuse()
        raise web.HTTPNotFound(text=_CLOSED)
