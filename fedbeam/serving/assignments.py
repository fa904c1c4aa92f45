"""The protocol's first half: a device checks in, gets a task and downloads its files."""

import hmac
from typing import TypeVar

from aiohttp import web
from google.protobuf.message import Message

from fedbeam.clients import protocol
from fedbeam.protos import devices_pb2 as pb
from fedbeam.runs import paths
from fedbeam.serving import bodies
from fedbeam.serving.desk import Desk
from fedbeam.serving.tokens import new_token

Kind = TypeVar("Kind", bound=Message)


class Assignments:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    def routes(self) -> list[web.RouteDef]:
        calls = {
            protocol.CHECK_IN: self._check_in,
            protocol.REPORT_ELIGIBILITY: self._report_eligibility,
            protocol.START_TASK: self._start_task,
            protocol.START_TASKS: self._start_tasks,
            protocol.REPORT_TASK: self._report_task,
        }
        download = "/files/{key}/{form:plain|gzip}/{name:.+}"
        return [
            # A proxy may have decoded the slashes of a population's name.
            *(web.post(p.replace("{population}", "{population:.+}"), c) for p, c in calls.items()),
            web.get(download, self._download, allow_head=False),
        ]

    async def _check_in(self, request: web.Request) -> web.Response:
        await self._read(request, pb.EligibilityEvalTaskRequest)
        window = protocol.retry_window(self._desk.retry_seconds)
        response = pb.EligibilityEvalTaskResponse(
            task_assignment_forwarding_info=self._desk.forwarding(request),
            session_id=new_token(),
            no_eligibility_eval_configured=pb.Empty(),
            retry_window_if_accepted=window,
            retry_window_if_rejected=window,
        )
        return bodies.reply(response)

    async def _report_eligibility(self, request: web.Request) -> web.Response:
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

    async def _report_task(self, request: web.Request) -> web.Response:
        report = await self._read(request, pb.ReportTaskResultRequest)
        if report.computation_status_code and (offer := self._desk.offer):
            offer.sessions.give_up(request.match_info["session"])
        return bodies.reply(pb.Empty())

    async def _download(self, request: web.Request) -> web.StreamResponse:
        offer, key, name = self._desk.offer, request.match_info["key"], request.match_info["name"]
        known = offer and key.isascii() and hmac.compare_digest(key, offer.download_key)
        if not (offer and known and offer.has_file(name)):
            raise web.HTTPNotFound(text="The open round has no such file.")
        gzipped = request.match_info["form"] == "gzip"
        kind = protocol.PROTOBUF if name == paths.PLAN else protocol.OCTETS
        kind += protocol.GZIP_SUFFIX if gzipped else ""
        data = await offer.read_file(name, gzipped)
        return await bodies.send(request, data, kind, self._desk.limits.stall_seconds)

    async def _read(self, request: web.Request, kind: type[Kind]) -> Kind:
        if request.match_info["population"] != self._desk.population:
            raise web.HTTPNotFound(text="This server has no such population.")
        return await bodies.read_message(request, kind, self._desk.limits)

    def _assign(
        self, request: web.Request, abilities: pb.ResourceCapabilities, wanted: list[str]
    ) -> pb.TaskAssignment | None:
        offer, session = self._desk.offer, request.match_info["session"]
        if offer is None or not offer.inbox.has_room or (wanted and offer.task not in wanted):
            return None
        form = "gzip" if protocol.GZIP in abilities.supported_compression_formats else "plain"
        files = f"{self._desk.own_url(request)}/files/{offer.download_key}/{form}"
        if (token := offer.sessions.assign(session)) is None:
            return None
        init = pb.Resource(inline_resource=pb.Resource.InlineResource())
        if offer.has_file(paths.CLIENT_INIT):
            init = pb.Resource(uri=f"{files}/{paths.CLIENT_INIT}")
        slices = f"{files}/{paths.SLICES}/{{served_at_id}}/{{key_base10}}"
        return pb.TaskAssignment(
            aggregation_data_forwarding_info=self._desk.forwarding(request),
            aggregation_id=offer.aggregation_id,
            init_checkpoint=init,
            plan=pb.Resource(uri=f"{files}/{paths.PLAN}"),
            session_id=session,
            authorization_token=token,
            task_name=offer.task,
            federated_select_uri_info=pb.FederatedSelectUriInfo(uri_template=slices),
            aggregation_info=pb.Empty(),
        )
