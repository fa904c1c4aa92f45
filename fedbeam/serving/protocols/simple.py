"""The Federated Compute protocol with simple aggregation.

A device checks in, gets a task, downloads its files, uploads its update and submits it.
"""

import collections
import dataclasses
import functools
import hashlib
import time
import weakref
from typing import Generic, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from google.protobuf.message import Message

from fedbeam.clients import protocol
from fedbeam.errors import DataError, UsageError
from fedbeam.protos import devices_pb2 as pb
from fedbeam.runs import paths
from fedbeam.serving import bodies, keys
from fedbeam.serving.app import ServerState
from fedbeam.serving.limits import Limits
from fedbeam.serving.open_round import OpenRound

Kind = TypeVar("Kind", bound=Message)
Value = TypeVar("Value")

_DOWNLOAD = "/files/{key}/{form:plain|gzip}/{name:.+}"
_LONGEST_RETRY = 365 * 24 * 3600


class SimpleProtocol:
    """The handlers of the protocol's calls. Only the event loop's thread runs them."""

    def __init__(self, state: ServerState, population: str, retry_seconds: float) -> None:
        if not (isinstance(retry_seconds, int | float) and 0 <= retry_seconds < _LONGEST_RETRY):
            raise UsageError(
                f"retry_seconds (--retry) is {retry_seconds!r}. "
                "Give a number of seconds, from 0 to less than a year."
            )
        self._state, self._limits = state, state.limits
        self._population = protocol.check_name("population", population)
        self._retry_window = protocol.retry_window(retry_seconds)
        self._by_round: weakref.WeakKeyDictionary[OpenRound, _Sessions]
        self._by_round = weakref.WeakKeyDictionary()
        # A spool goes with its slot, be it aborted, expired or left behind by its round.
        self._spools: weakref.WeakSet[bodies.Spool] = weakref.WeakSet()

    def routes(self) -> list[web.RouteDef]:
        calls = {
            protocol.CHECK_IN: self._check_in,
            protocol.REPORT_ELIGIBILITY: self._report_eligibility,
            protocol.START_TASK: self._start_task,
            protocol.START_TASKS: self._start_tasks,
            protocol.REPORT_TASK: self._report_task,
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
            routes.append(web.post(pattern, functools.partial(self._with_key, call)))
        return routes

    async def _with_key(self, call: Handler, request: web.Request) -> web.StreamResponse:
        key, given = self._state.endpoint.api_key, request.headers.get(protocol.API_KEY_HEADER, "")
        if key is not None and not keys.matches(given, key):
            raise web.HTTPUnauthorized(text=f"The {protocol.API_KEY_HEADER} is missing or wrong.")
        return await call(request)

    async def _check_in(self, request: web.Request) -> web.Response:
        await self._read(request, pb.EligibilityEvalTaskRequest)
        response = pb.EligibilityEvalTaskResponse(
            task_assignment_forwarding_info=self._forwarding(request),
            session_id=keys.new_token(),
            no_eligibility_eval_configured=pb.Empty(),
            retry_window_if_accepted=self._retry_window,
            retry_window_if_rejected=self._retry_window,
        )
        return _reply(response)

    async def _report_eligibility(self, request: web.Request) -> web.Response:
        await self._read(request, pb.Empty)
        return _reply(pb.Empty())

    async def _start_task(self, request: web.Request) -> web.Response:
        asked = await self._read(request, pb.StartTaskAssignmentRequest)
        if task := self._assign(request, asked.resource_capabilities, wanted=[]):
            response = pb.StartTaskAssignmentResponse(task_assignment=task)
        else:
            response = pb.StartTaskAssignmentResponse(rejection_info=pb.Empty())
        return _reply(protocol.finished_operation(response, pb.StartTaskAssignmentMetadata()))

    async def _start_tasks(self, request: web.Request) -> web.Response:
        asked = await self._read(request, pb.PerformMultipleTaskAssignmentsRequest)
        task = self._assign(request, asked.resource_capabilities, list(asked.task_names))
        tasks = [task] if task else []
        return _reply(pb.PerformMultipleTaskAssignmentsResponse(task_assignments=tasks))

    async def _download(self, request: web.Request) -> web.StreamResponse:
        round, name = self._state.round, request.match_info["name"]
        if not (
            round
            and keys.matches(request.match_info["key"], self._sessions(round).download_key)
            and round.has_file(name)
        ):
            raise web.HTTPNotFound(text="The open round has no such file.")
        gzipped = request.match_info["form"] == "gzip"
        kind = protocol.PROTOBUF if name == paths.PLAN else protocol.OCTETS
        headers = {
            "Content-Type": kind + (protocol.GZIP_SUFFIX if gzipped else ""),
            protocol.PHASE_HEADER: round.config.settings.phase,
        }
        data = await round.read_file(name, gzipped)
        return await bodies.send(request, data, headers, self._limits.stall_seconds)

    async def _report_task(self, request: web.Request) -> web.Response:
        report = await self._read(request, pb.ReportTaskResultRequest)
        if report.computation_status_code and (round := self._state.round):
            self._sessions(round).give_up(request.match_info["session"])
        return _reply(pb.Empty())

    async def _start_upload(self, request: web.Request) -> web.Response:
        await self._read(request, pb.Empty)
        forwarding, sessions = self._forwarding(request), self._sessions(self._round(request))
        token, slot = _valid(sessions.start_upload(request.match_info["token"]))
        response = pb.StartAggregationDataUploadResponse(
            aggregation_protocol_forwarding_info=forwarding,
            resource=pb.ByteStreamResource(
                data_upload_forwarding_info=forwarding, resource_name=slot.resource
            ),
            client_token=token,
        )
        metadata = pb.StartAggregationDataUploadMetadata()
        return _reply(protocol.finished_operation(response, metadata))

    async def _upload(self, request: web.Request) -> web.Response:
        gzipped, round = bodies.is_gzipped(request), _valid(self._state.round)
        sessions = self._sessions(round)
        sessions.uploading.drop_expired()
        if len(self._spools) >= self._limits.waiting_uploads:
            raise web.HTTPTooManyRequests(text="Too many uploads are under way. Try again later.")
        slot = _valid(sessions.unused_slots.redeem(request.match_info["resource"]))
        spool, limit = bodies.Spool(), round.upload_limit
        self._spools.add(spool)
        try:
            await bodies.receive(request, spool.write, limit, self._limits.stall_seconds)
            if gzipped:
                await round.in_worker(spool.inflate, limit)
        except BaseException:
            self._release(spool)
            raise
        slot.upload = spool
        return _reply(pb.Empty())

    async def _submit(self, request: web.Request) -> web.Response:
        submitted = await self._read(request, pb.SubmitAggregationResultRequest)
        round = self._round(request)
        sessions = self._sessions(round)
        slot = _valid(sessions.finish(request.match_info["token"]))
        if (spool := slot.upload) is None:
            raise web.HTTPBadRequest(text="No whole upload has arrived for this token.")
        try:
            if submitted.resource_name != slot.resource:
                raise web.HTTPBadRequest(text="This token's upload has another resource name.")
            await round.in_worker(lambda: round.accept(spool.read()))
        except DataError as error:
            if not sessions.has_refused:  # Once, or devices could flood the log.
                sessions.has_refused = True
                self._state.on_warning(f"Round {round.number} refused an upload: {error}.")
            raise web.HTTPBadRequest(text=f"The update is invalid: {error}.") from None
        finally:
            self._release(spool)
        return _reply(pb.Empty())

    async def _abort(self, request: web.Request) -> web.Response:
        await self._read(request, pb.Empty)
        _valid(self._sessions(self._round(request)).finish(request.match_info["token"]))
        return _reply(pb.Empty())

    def _assign(
        self, request: web.Request, abilities: pb.ResourceCapabilities, wanted: list[str]
    ) -> pb.TaskAssignment | None:
        round, session = self._state.round, request.match_info["session"]
        if round is None or not round.inbox.has_room or (wanted and round.task not in wanted):
            return None
        sessions = self._sessions(round)
        form = "gzip" if protocol.GZIP in abilities.supported_compression_formats else "plain"
        files = f"{self._state.own_url(request)}/files/{sessions.download_key}/{form}"
        if (token := sessions.assign(session)) is None:
            return None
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
            authorization_token=token,
            task_name=round.task,
            federated_select_uri_info=pb.FederatedSelectUriInfo(uri_template=slices),
            aggregation_info=pb.Empty(),
        )

    async def _read(self, request: web.Request, kind: type[Kind]) -> Kind:
        if request.match_info.get("population", self._population) != self._population:
            raise web.HTTPNotFound(text="This server has no such population.")
        return await bodies.read_message(request, kind, self._limits)

    def _forwarding(self, request: web.Request) -> pb.ForwardingInfo:
        return pb.ForwardingInfo(target_uri_prefix=self._state.own_url(request))

    def _round(self, request: web.Request) -> OpenRound:
        round = self._state.round
        if round is None or round.id != request.match_info["aggregation"]:
            raise web.HTTPNotFound(text="There is no such aggregation, or its round is closed.")
        return round

    def _sessions(self, round: OpenRound) -> "_Sessions":
        if round not in self._by_round:
            self._by_round[round] = _Sessions(self._limits)
        return self._by_round[round]

    def _release(self, spool: bodies.Spool) -> None:
        self._spools.discard(spool)
        spool.close()


@dataclasses.dataclass
class _Slot:
    """The place for one device's upload, which is set once all of it has arrived."""

    resource: str
    upload: bodies.Spool | None = None


class _Sessions:
    """How far each device has come in one round."""

    def __init__(self, limits: Limits) -> None:
        self.download_key, self.has_refused = keys.new_token(), False
        self._most = limits.sessions
        self._assigned: _Tokens[str] = _Tokens(limits.token_seconds)
        self._token_of_session: _Tokens[str] = _Tokens(limits.token_seconds)
        self.uploading: _Tokens[_Slot] = _Tokens(limits.token_seconds)
        self.unused_slots: _Tokens[_Slot] = _Tokens(limits.token_seconds)

    def assign(self, session: str) -> str | None:
        """Returns an authorization token, if there is room."""
        if len(self._assigned) + len(self.uploading) >= self._most:
            return None
        key = _digest(session)
        token = self._assigned.issue(key)
        self._token_of_session.issue(token, key)
        return token

    def give_up(self, session: str) -> None:
        self._assigned.redeem(self._token_of_session.redeem(_digest(session)) or "")

    def start_upload(self, authorization: str) -> tuple[str, _Slot] | None:
        """Returns the client token and its slot."""
        if (key := self._assigned.redeem(authorization)) is None:
            return None
        self._token_of_session.redeem(key)
        slot = _Slot(keys.new_token())
        self.unused_slots.issue(slot, slot.resource)
        return self.uploading.issue(slot), slot

    def finish(self, client_token: str) -> _Slot | None:
        if slot := self.uploading.redeem(client_token):
            self.unused_slots.redeem(slot.resource)
        return slot


class _Tokens(Generic[Value]):
    """Values under unguessable names, which work once and expire."""

    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime
        self._entries: collections.OrderedDict[str, tuple[float, Value]] = collections.OrderedDict()

    def __len__(self) -> int:
        self.drop_expired()
        return len(self._entries)

    def issue(self, value: Value, token: str | None = None) -> str:
        token = token or keys.new_token()
        self.redeem(token)
        self._entries[token] = (time.monotonic() + self._lifetime, value)
        return token

    def redeem(self, token: str) -> Value | None:
        self.drop_expired()
        return self._entries.pop(token, (0, None))[1]

    def drop_expired(self) -> None:
        now = time.monotonic()
        while self._entries and next(iter(self._entries.values()))[0] <= now:
            self._entries.popitem(last=False)


def _digest(session: str) -> str:
    """Returns a short name for a session, as the device chooses its id and so the id's length."""
    return hashlib.sha256(session.encode(errors="backslashreplace")).hexdigest()


def _valid(found: Value | None) -> Value:
    if found is None:
        raise web.HTTPUnauthorized(text="The token is unknown, used or expired.")
    return found


def _reply(message: Message) -> web.Response:
    return web.Response(body=message.SerializeToString(), content_type=protocol.PROTOBUF)
