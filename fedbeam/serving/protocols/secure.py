"""The Federated Compute protocol's calls for secure aggregation.

A device that has trained waits for a cohort. It then sends its keys, its shares, its masked
vectors, and the shares that unmask the sum. Each call but the last starts an operation, which the
device polls until the others have answered too. A repeated call gets the first one's answer.
"""

import collections
import functools
import hashlib
import weakref
from typing import Any

from aiohttp import web
from google.protobuf.message import Message

from fedbeam.clients import protocol
from fedbeam.errors import DataError, RoundClosedError
from fedbeam.protos import devices_pb2 as pb
from fedbeam.serving import bodies, tokens
from fedbeam.serving.app import ServerState
from fedbeam.serving.protocols import secure_cohorts
from fedbeam.serving.protocols.secure_cohorts import Cohort, Lobby, Member, Step
from fedbeam.serving.protocols.simple import SimpleProtocol

_CALLS: dict[Step, tuple[str, type[Message]]] = {
    Step.START: (protocol.START_SECURE, pb.Empty),
    Step.KEYS: (protocol.ADVERTISE_KEYS, pb.AdvertiseKeysRequest),
    Step.SHARES: (protocol.SHARE_KEYS, pb.ShareKeysRequest),
    Step.SUBMIT: (protocol.SUBMIT_MASKED, pb.SubmitSecureAggregationResultRequest),
    Step.UNMASK: (protocol.UNMASK, pb.UnmaskRequest),
}
_METADATA: dict[Step, Any] = {
    Step.KEYS: pb.AdvertiseKeysMetadata,
    Step.SHARES: pb.ShareKeysMetadata,
    Step.SUBMIT: pb.SubmitSecureAggregationResultMetadata,
}
_UPLOAD = protocol.UPLOAD.format(resource="{part:masked|plain}-{token}")
_POLL = f"/v1/{protocol.OPERATIONS}{{step:[0-3]}}-{{token}}"
POLL_SECONDS = 0.25
_MOST_ANSWERS = 16
_SESSIONS_PER_MEMBER = 4  # A member keeps the shares that it was sent, about 10 kB.


def plan_routes(population: str, retry_seconds: float, state: ServerState) -> list[web.RouteDef]:
    """Returns the routes of the whole protocol, with simple and with secure aggregation."""
    signer = tokens.Signer()
    simple = SimpleProtocol(state, signer, population, retry_seconds)
    # The simple protocol's route for uploads would match the secure one's too, so it comes last.
    return SecureProtocol(state, signer).routes() + simple.routes()


class SecureProtocol:
    """The handlers of the calls. Only the event loop's thread runs them.

    `signer` is the one that signed the authorization tokens of task assignments.
    """

    def __init__(self, state: ServerState, signer: tokens.Signer) -> None:
        self._state, self._signer = state, signer
        self._most = state.limits.sessions // _SESSIONS_PER_MEMBER + 1
        # A member is known while it is among the latest, and always while a cohort holds it.
        self._members: weakref.WeakValueDictionary[str, Member] = weakref.WeakValueDictionary()
        self._recent: collections.deque[Member] = collections.deque(maxlen=self._most)
        self._lobby: Lobby | None = None

    def routes(self) -> list[web.RouteDef]:
        calls = (
            web.post(path, functools.partial(self._call, s)) for s, (path, _) in _CALLS.items()
        )
        return [
            *calls,
            web.post(protocol.ABORT_SECURE, self._abort),
            web.post(_UPLOAD, self._upload),
            web.get(_POLL, self._poll, allow_head=False),
        ]

    async def _call(self, step: Step, request: web.Request) -> web.Response:
        try:
            message = await self._state.read_message(request, _CALLS[step][1])
        except web.HTTPClientError:
            if step != Step.START:
                self._caller(request, "secure client").drop("it sent a malformed message")
            raise
        member = (
            self._join(request) if step == Step.START else self._caller(request, "secure client")
        )
        call = step, hashlib.sha256(message.SerializeToString(deterministic=True)).digest()
        async with member.lock:
            answer = member.answers.get(call) or await self._answer(member, step, message)
            if len(member.answers) < _MOST_ANSWERS:
                member.answers[call] = answer
        kind = protocol.PROTOBUF if answer[0] == 200 else "text/plain"
        return web.Response(status=answer[0], body=answer[1], content_type=kind)

    async def _answer(self, member: Member, step: Step, message: Any) -> tuple[int, bytes]:
        """Takes a message that is no repeat, and returns the status and body of the reply."""
        try:
            if member.cohort and member.is_due(step):
                await self._take(member.cohort, member, step, message)
            elif step == Step.UNMASK and member.dismissal:
                return 401, f"The device is out, as {member.dismissal}.".encode(errors="replace")
            elif not (step == Step.START or member.dismissal or _is_late_unmask(member, step)):
                raise DataError("it came out of turn")
        except DataError as error:
            member.drop(f"its message was refused: {error}")
            return 400, f"The message is invalid: {error}.".encode(errors="replace")
        reply = pb.Empty() if step == Step.UNMASK else self._operation(member, step, None)
        return 200, reply.SerializeToString()

    async def _take(self, cohort: Cohort, member: Member, step: Step, message: Any) -> None:
        if step == Step.KEYS:
            cohort.exchange.take_keys(member.position, message.advertised.keys)
        elif step == Step.SHARES:
            cohort.exchange.take_shares(member.position, message.shares)
        elif step == Step.UNMASK:
            cohort.exchange.take_response(member.position, message.response)
        else:
            await self._check_uploads(cohort, member, message)
        if member.is_due(step):  # Its deadline may have passed during the check.
            member.step = step

    async def _check_uploads(
        self, cohort: Cohort, member: Member, submitted: pb.SubmitSecureAggregationResultRequest
    ) -> None:
        named = {"masked": submitted.masked_resource_name, "plain": submitted.plain_resource_name}
        named = {part: name for part, name in named.items() if name or part == "masked"}
        if named != {part: self._resource(member, part) for part in member.spools}:
            raise DataError("it does not name the uploads that have arrived for its token")
        masked, plain = member.spools["masked"], member.spools.get("plain")
        try:
            member.sizes = await cohort.round.in_worker(cohort.secure.check, masked, plain)
        except Exception as error:
            if not member.is_due(Step.SUBMIT):  # It was dropped meanwhile, with its uploads.
                return
            if isinstance(error, DataError):
                self._state.report_invalid(cohort.round, str(error))
            raise

    async def _upload(self, request: web.Request) -> web.Response:
        part, connection = request.match_info["part"], self._state.connection(request)
        member = self._member(request, part) or tokens.refuse()
        cohort = member.cohort
        if part in member.checksums and not member.dismissal:  # A repeat is only compared.
            checksum = await bodies.checksum(request, connection, member.upload_limits[part])
        elif cohort and member.is_due(Step.SUBMIT):
            checksum = await self._receive(request, cohort, member, part)
        else:
            checksum = None
        if member.dismissal or checksum is None or checksum != member.checksums.get(part):
            member.drop("it uploaded out of turn")
            tokens.refuse()
        return bodies.reply(pb.Empty())

    async def _receive(
        self, request: web.Request, cohort: Cohort, member: Member, part: str
    ) -> int:
        """Returns the body's checksum. It is kept only if the cohort still waits for it."""
        spool, limit = cohort.round.spools.new(), member.upload_limits[part]
        connection = self._state.connection(request)
        try:
            checksum = await bodies.spool_upload(request, connection, cohort.round, spool, limit)
            if member.is_due(Step.SUBMIT) and part not in member.checksums:
                member.spools[part], member.checksums[part] = spool, checksum
        except RoundClosedError:
            tokens.refuse()
        except web.HTTPClientError:
            member.drop("it sent a malformed upload")
            raise
        finally:
            if member.spools.get(part) is not spool:
                spool.release()
        return checksum

    async def _poll(self, request: web.Request) -> web.Response:
        step, member = Step(int(request.match_info["step"])), self._member(request, "operation")
        if member is None or not any(asked == step for asked, _ in member.answers):
            raise web.HTTPNotFound(text="There is no such operation.")
        member.last_seen = secure_cohorts.clock()
        if step == Step.START and step not in member.results and member.cohort:
            member.results[step] = self._start_response(request, member, member.cohort)
        return bodies.reply(self._operation(member, step, member.results.get(step)))

    async def _abort(self, request: web.Request) -> web.Response:
        await self._state.read_message(request, pb.Empty)
        # A device that still waits for a cohort has no other token than its assignment's.
        member = self._member(request, "authorization") or self._caller(request, "secure client")
        member.drop("it gave up")
        return bodies.reply(pb.Empty())

    def _operation(self, member: Member, step: Step, result: Message | None) -> pb.Operation:
        token = self._signer.sign("operation", member.id)
        operation = pb.Operation(name=f"{protocol.OPERATIONS}{step.value}-{token}")
        if step in _METADATA:
            metadata = _METADATA[step](polling_interval=protocol.duration(POLL_SECONDS))
            operation.metadata.CopyFrom(protocol.packed(metadata))
        if result is not None:
            operation.response.CopyFrom(protocol.packed(result))
        elif member.dismissal:
            operation.error.code = protocol.ABORTED
            operation.error.message = f"The device is out, as {member.dismissal}."
        operation.done = operation.HasField("result")
        return operation

    def _start_response(self, request: web.Request, member: Member, cohort: Cohort) -> Message:
        secure, kind = cohort.secure, pb.StartSecureAggregationResponse
        to = pb.ForwardingInfo(target_uri_prefix=self._state.own_url(request))
        masked, plain = (
            pb.ByteStreamResource(
                data_upload_forwarding_info=to, resource_name=self._resource(member, part)
            )
            for part in ("masked", "plain")
        )
        return kind(
            forwarding_info=to,
            aggregands={each.name: kind.Aggregand(modulus=each.modulus) for each in secure.vectors},
            cohort=kind.CohortInfo(size=secure.size, threshold=secure.threshold),
            masked_resource=masked,
            plain_resource=plain,
            client_token=self._signer.sign("secure client", member.id),
        )

    def _resource(self, member: Member, part: str) -> str:
        return f"{part}-{self._signer.sign(part, member.id)}"

    def _join(self, request: web.Request) -> Member:
        """Returns the member that a start call stands for, who is new unless it is a repeat."""
        id = self._signer.subject("authorization", request.match_info["token"])
        round, aggregation = self._state.round, request.match_info["aggregation"]
        is_open = round and id and id[: -tokens.TOKEN_DIGITS] == aggregation == round.id
        if round and round.secure and id and is_open and id not in self._members:
            if self._lobby is None or self._lobby.round is not round:
                self._lobby = Lobby(self._state, round, self._most)
            limits = {"masked": round.secure.masked_limit, "plain": round.secure.plain_limit}
            member = self._members[id] = Member(id, self._device(request, id), limits)
            self._recent.append(member)
            self._lobby.admit(member)
        return self._caller(request, "authorization")

    def _caller(self, request: web.Request, purpose: str) -> Member:
        """Returns the member whose token and aggregation are in a call's path."""
        member, aggregation = self._member(request, purpose), request.match_info["aggregation"]
        if member and member.id[: -tokens.TOKEN_DIGITS] == aggregation:
            return member
        round = self._state.round
        if round and round.secure and round.id == aggregation:
            tokens.refuse()
        raise web.HTTPNotFound(text="There is no such secure aggregation, or its round is closed.")

    def _member(self, request: web.Request, purpose: str) -> Member | None:
        token, round = request.match_info["token"], self._state.round
        id = token[: -tokens.TOKEN_DIGITS]
        member, device = self._members.get(id), self._device(request, id)
        if member:
            is_own = member.device == device and self._signer.subject(purpose, token)
            return member if is_own else None
        if round and round.secure and id.startswith(round.id) and device in round.secure.counted:
            # An earlier server stored its cohort. It must not take this for a dismissal.
            raise web.HTTPConflict(text="This device's update is already in the round.")
        return None

    def _device(self, request: web.Request, id: str) -> str:
        return self._state.client(request) or tokens.digest(id)


def _is_late_unmask(member: Member, step: Step) -> bool:
    """Whether an included device sends its shares after the cohort has done without them."""
    return step == Step.UNMASK and member.step == Step.SUBMIT and Step.SUBMIT in member.results
