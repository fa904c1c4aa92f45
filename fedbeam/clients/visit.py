"""A device's side of the protocol: one visit to the server, from check-in to submit."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

from fedbeam.clients import protocol
from fedbeam.clients.connection import Connection, parse
from fedbeam.clients.training import Trainer
from fedbeam.errors import FedbeamError, GraphError, RefusedError, ServerError
from fedbeam.protos import devices_pb2 as pb

Kind = TypeVar("Kind", bound=Message)

# Values of google.rpc.Code.
_OK, _CANCELLED, _INTERNAL = 0, 1, 13
_ABILITIES = pb.ResourceCapabilities(supported_compression_formats=[protocol.GZIP])
_REMEDIES = {401: "Give the server's key with --api-key-file.", 404: "Check --population."}


@dataclasses.dataclass(frozen=True)
class Visit:
    connection: Connection
    population: str
    welcome: pb.EligibilityEvalTaskResponse

    @classmethod
    def check_in(cls, connection: Connection, server: str, population: str) -> "Visit":
        to = pb.ForwardingInfo(target_uri_prefix=server)
        request = pb.EligibilityEvalTaskRequest(resource_capabilities=_ABILITIES)
        reply = pb.EligibilityEvalTaskResponse
        try:
            welcome = connection.call(to, protocol.CHECK_IN, request, reply, population=population)
        except RefusedError as error:
            remedy = _REMEDIES.get(error.status, "Check --server.")
            raise ServerError(f"Cannot join {population}. {error} {remedy}") from None
        if welcome.WhichOneof("result") in (None, "eligibility_eval_task"):
            raise ServerError(
                f"{server} wants an eligibility task run, or speaks another protocol. "
                "Give the URL that `fedbeam serve` prints."
            )
        return cls(connection, population, welcome)

    def ask_for_task(self) -> pb.TaskAssignment | None:
        if self.welcome.HasField("rejection_info"):
            return None
        request = pb.StartTaskAssignmentRequest(resource_capabilities=_ABILITIES)
        operation = self._call(protocol.START_TASK, request, pb.Operation)
        response = _result(operation, pb.StartTaskAssignmentResponse)
        return response.task_assignment if response.HasField("task_assignment") else None

    def decline(self, task: pb.TaskAssignment) -> None:
        self._report(task, _CANCELLED)

    def train(self, task: pb.TaskAssignment, trainer: Trainer) -> bytes:
        if not task.HasField("aggregation_info"):
            raise ServerError(
                f"The task {task.task_name} needs secure or confidential aggregation, which this "
                "device lacks. Use a task that `fedbeam serve` offers."
            )

        def fetch_slice(served_at: str, key: int) -> bytes:
            uri = task.federated_select_uri_info.uri_template
            uri = uri.replace("{served_at_id}", served_at).replace("{key_base10}", str(key))
            return self.connection.fetch(pb.Resource(uri=uri))

        plan, client_init = map(self.connection.fetch, (task.plan, task.init_checkpoint))
        try:
            upload = trainer.train(plan, client_init, fetch_slice)
        except FedbeamError as error:
            self._report(task, _INTERNAL)
            if isinstance(error, GraphError):
                raise GraphError(
                    f"The task {task.task_name} cannot use this device's examples: {error}. "
                    "Give examples with the features that the plan reads."
                ) from None
            raise
        self._report(task, _OK)
        return upload

    def upload(self, task: pb.TaskAssignment, upload: bytes) -> Callable[[], object]:
        """Returns the call that submits it."""
        call = functools.partial(self.connection.call, aggregation=task.aggregation_id)
        to, token = task.aggregation_data_forwarding_info, task.authorization_token
        operation = call(to, protocol.START_UPLOAD, pb.Empty(), pb.Operation, token=token)
        slot = _result(operation, pb.StartAggregationDataUploadResponse)
        to, token = slot.aggregation_protocol_forwarding_info, slot.client_token
        try:
            self.connection.upload(slot.resource, upload)
        except FedbeamError:
            with contextlib.suppress(FedbeamError):
                call(to, protocol.ABORT, pb.Empty(), pb.Empty, token=token)
            raise
        request = pb.SubmitAggregationResultRequest(resource_name=slot.resource.resource_name)
        return lambda: call(to, protocol.SUBMIT, request, pb.Empty, token=token)

    def _report(self, task: pb.TaskAssignment, code: int) -> None:
        report = pb.ReportTaskResultRequest(
            computation_status_code=code,
            aggregation_id=task.aggregation_id,
            task_name=task.task_name,
        )
        with contextlib.suppress(FedbeamError):  # Nothing depends on a report.
            self._call(protocol.REPORT_TASK, report, pb.Empty)

    def _call(self, path: str, request: Message, reply: type[Kind]) -> Kind:
        to, session = self.welcome.task_assignment_forwarding_info, self.welcome.session_id
        return self.connection.call(
            to, path, request, reply, population=self.population, session=session
        )


def _result(operation: pb.Operation, kind: type[Kind]) -> Kind:
    if not operation.response.type_url.endswith(f"/{kind.DESCRIPTOR.full_name}"):
        cause = operation.error.message or "its operation is unfinished"
        raise ServerError(f"The server sent no {kind.__name__}: {cause}. Check the server.")
    return parse(operation.response.value, kind)
