"""A device: it takes part once in each round that a server offers."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
import threading
from collections.abc import Callable, Mapping
from typing import NoReturn

from fedbeam.checkpoints import Tensors
from fedbeam.clients import protocol
from fedbeam.clients.addresses import File, base_url
from fedbeam.clients.connection import Connection, check_secure, operation_result
from fedbeam.clients.keys import ClientKey
from fedbeam.clients.memory import JoinedRounds
from fedbeam.clients.patience import Patience
from fedbeam.clients.population import all_shards
from fedbeam.clients.secure import LeftCohort, SecureSubmission
from fedbeam.clients.training import EVERY_COLLECTION, PlanTrainer
from fedbeam.errors import (
    DataError,
    FedbeamError,
    GraphError,
    RefusedError,
    ServerError,
    UnavailableError,
    UsageError,
)
from fedbeam.formats.tfrecord import read_records
from fedbeam.protos import devices_pb2 as pb
from fedbeam.storage import Location, StorageOptions, open_folder, read_file, with_options

_LOG = logging.getLogger(__name__)
_SHORTEST_PAUSE = 0.05
_ROUND_CLOSED = (401, 404)
_ABILITIES = pb.ResourceCapabilities(supported_compression_formats=[protocol.GZIP])
_REMEDIES = {401: "Give the server's key with --api-key-file.", 404: "Check --population."}


def run_device(
    server: str,
    population: str,
    data: Location | Mapping[str, Location],
    rounds: int | None = None,
    *,
    api_key: str | None = None,
    api_key_file: Location | None = None,
    cafile: File = None,
    patience: float = 60,
    state: File = None,
    clear_secure_sums: bool = False,
    storage_options: StorageOptions = None,
    on_submit: Callable[[str], None] = lambda task: None,
    on_warning: Callable[[str], None] = _LOG.warning,
    stop: threading.Event | None = None,
) -> int:
    """Takes part in a server's rounds. It runs whatever graph the server sends.

    Args:
        server: The server's base URL.
        population: The population to join.
        data: A TFRecord file of examples, or one for each collection URI. A shard stands for all.
        rounds: How many rounds to take part in. By default there is no end.
        api_key, api_key_file: The server's key, or a file that holds it and may change.
        cafile: A PEM certificate authority to trust.
        patience: For how many seconds to repeat a call that fails in a way that may pass.
        state: A folder in which to remember its rounds, so as to repeat none after a restart.
        clear_secure_sums: Sends the inputs of secure sums in the clear, if the server asks so.
        storage_options: Arguments for the fsspec file system, if a file is in a bucket.
        on_submit: Gets the task's name after each round that it took part in.
        on_warning: Gets a line about each outage and each missed round.
        stop: Ends the device once it is set. It finishes an upload first, but leaves a cohort.

    Returns:
        How many rounds it took part in.

    Raises:
        ServerError: The server stays away, or refuses the device or its update.
        UsageError: The server asks for secure inputs in the clear, and they may not be sent so.
        DataError, GraphError: The examples cannot be read, or the plan fails on them.
    """
    server, stop = base_url(server, "--server"), stop or threading.Event()
    check_secure(server)
    protocol.check_name("population", population)
    key = ClientKey(api_key, with_options(api_key_file, storage_options))
    count, waiting = 0, Patience(patience, stop, on_warning)
    identity = [population, _identify(data)]
    with (
        contextlib.closing(Connection(key, cafile, waiting)) as connection,
        contextlib.closing(JoinedRounds(state, identity, on_warning)) as joined,
    ):
        local = _LocalTraining(data, clear_secure_sums, storage_options)
        while not stop.is_set() and (rounds is None or count < rounds):
            try:
                session = DeviceSession.check_in(connection, server, population)
                window = session.check_in_response.retry_window_if_rejected
                task = session.ask_for_task()
                if task is not None and task.aggregation_id in joined:
                    session.decline(task)
                elif task is not None:
                    window = session.check_in_response.retry_window_if_accepted
                    if session.take_part(task, local, joined, on_warning):
                        count += 1
                        on_submit(task.task_name)
            except UnavailableError as error:
                if stop.is_set():
                    break
                raise ServerError(
                    f"{error} Check --server and that the server runs, or raise --patience."
                ) from None
            if count != rounds:
                delays = map(protocol.seconds, (window.delay_min, window.delay_max))
                waiting.pause(*(max(delay, _SHORTEST_PAUSE) for delay in delays))
    return count


def _identify(data: Location | Mapping[str, Location]) -> list[str]:
    """Returns what tells a device from the others on its machine: where its examples are."""
    files = data.values() if isinstance(data, Mapping) else [data]
    return sorted(open_folder(file).url for file in files)


class _LocalTraining:
    """Trains on a device's files. It reads them when it is made, so that a mistake shows early."""

    def __init__(
        self,
        data: Location | Mapping[str, Location],
        clear_secure_sums: bool,
        options: StorageOptions = None,
    ) -> None:
        self._clear_secure_sums = clear_secure_sums
        files = data if isinstance(data, Mapping) else {EVERY_COLLECTION: data}
        self._examples = {uri: _read_examples(file, options) for uri, file in files.items()}
        # TensorFlow loads now, and not while a round waits.
        importlib.import_module("fedbeam.clients.graphs.runner")
        # A program may alternate between a few plans.
        self._trainer = functools.lru_cache(maxsize=4)(PlanTrainer)

    def train(
        self, connection: Connection, task: pb.TaskAssignment
    ) -> tuple[Tensors, bytes | None]:
        """Downloads the task's files, and returns the tensors to mask and the plain upload."""

        def fetch_slice(served_at: str, key: int) -> bytes:
            uri = task.federated_select_uri_info.uri_template
            uri = uri.replace("{served_at_id}", served_at).replace("{key_base10}", str(key))
            return connection.fetch(pb.Resource(uri=uri)).data

        plan, client_init = map(connection.fetch, (task.plan, task.init_checkpoint))
        trainer = self._trainer(plan.data, plan.headers.get(protocol.PHASE_HEADER, "v1"))
        is_masked = task.HasField("secure_aggregation_info")
        if is_masked and not trainer.secure_inputs:
            raise ServerError(
                f"The task {task.task_name} asks for secure aggregation, but its plan has no "
                "secure sum. Check the server."
            )
        if trainer.secure_inputs and not (is_masked or self._clear_secure_sums):
            raise UsageError(
                f"The plan of {task.task_name} promises secure sums, but the server asks for their "
                "inputs in the clear. Nothing was sent. To allow that, pass --clear-secure-sums."
            )
        try:
            update = trainer.train(self._examples, client_init.data, fetch_slice, self._lacks)
        except GraphError as error:
            raise GraphError(
                f"The task {task.task_name} cannot use this device's examples: {error}. "
                "Give examples with the features that the plan reads."
            ) from None
        if is_masked:
            return update.secure, trainer.encode_plain(update)
        return {}, trainer.encode(update)

    def _lacks(self, uri: str) -> NoReturn:
        raise UsageError(
            f"The plan reads the collection {uri}, but this device has only "
            f"{', '.join(self._examples)}. Add --data {uri}=FILE."
        )


@dataclasses.dataclass(frozen=True)
class DeviceSession:
    """A device's calls to the server, from one check-in to its submit."""

    connection: Connection
    population: str
    check_in_response: pb.EligibilityEvalTaskResponse

    @classmethod
    def check_in(cls, connection: Connection, server: str, population: str) -> "DeviceSession":
        to = pb.ForwardingInfo(target_uri_prefix=server)
        request = pb.EligibilityEvalTaskRequest(resource_capabilities=_ABILITIES)
        kind = pb.EligibilityEvalTaskResponse
        try:
            response = connection.call(to, protocol.CHECK_IN, request, kind, population=population)
        except RefusedError as error:
            remedy = _REMEDIES.get(error.status, "Check --server.")
            raise ServerError(f"Cannot join {population}. {error} {remedy}") from None
        if response.WhichOneof("result") in (None, "eligibility_eval_task"):
            raise ServerError(
                f"{server} wants an eligibility task run, or speaks another protocol. "
                "Give the URL that `fedbeam serve` prints."
            )
        return cls(connection, population, response)

    def ask_for_task(self) -> pb.TaskAssignment | None:
        if self.check_in_response.HasField("rejection_info"):
            return None
        request = pb.StartTaskAssignmentRequest(resource_capabilities=_ABILITIES)
        to, names = self.check_in_response.task_assignment_forwarding_info, self._names()
        operation = self.connection.call(to, protocol.START_TASK, request, pb.Operation, **names)
        response = operation_result(operation, pb.StartTaskAssignmentResponse)
        return response.task_assignment if response.HasField("task_assignment") else None

    def decline(self, task: pb.TaskAssignment) -> None:
        self._report(task, protocol.CANCELLED)

    def take_part(
        self,
        task: pb.TaskAssignment,
        local: _LocalTraining,
        joined: JoinedRounds,
        on_warning: Callable[[str], None],
    ) -> bool:
        """Trains, uploads and submits. Returns whether the round may hold this device's update."""
        if not (task.HasField("aggregation_info") or task.HasField("secure_aggregation_info")):
            raise ServerError(
                f"The task {task.task_name} needs confidential aggregation, which this "
                "device lacks. Use a task that `fedbeam serve` offers."
            )
        try:
            secure, upload = self._train(task, local)
            if secure:
                remember = functools.partial(joined.add, task.aggregation_id)
                SecureSubmission(self.connection, task, remember).send(secure, upload)
            else:
                self._submit(task, upload or b"", joined, on_warning)
        except LeftCohort as left:
            if left.may_count:
                on_warning(f"{left} Its update may have counted, so it is not sent again.")
            else:
                joined.discard(task.aggregation_id)
                on_warning(f"A cohort of {task.task_name} went on without this device. {left}")
            return left.may_count
        except RefusedError as error:
            joined.discard(task.aggregation_id)
            if error.status not in _ROUND_CLOSED:
                raise ServerError(
                    f"The update for {task.task_name} was refused. {error} Check the examples."
                ) from None
            on_warning(f"A round of {task.task_name} went on without this device. {error}")
            return False
        return True

    def _train(
        self, task: pb.TaskAssignment, local: _LocalTraining
    ) -> tuple[Tensors, bytes | None]:
        try:
            update = local.train(self.connection, task)
        except FedbeamError:
            self._report(task, protocol.INTERNAL)
            raise
        self._report(task, protocol.OK)
        return update

    def _submit(
        self,
        task: pb.TaskAssignment,
        upload: bytes,
        joined: JoinedRounds,
        on_warning: Callable[[str], None],
    ) -> None:
        call = functools.partial(self.connection.call, aggregation=task.aggregation_id)
        to, token = task.aggregation_data_forwarding_info, task.authorization_token
        operation = call(to, protocol.START_UPLOAD, pb.Empty(), pb.Operation, token=token)
        slot = operation_result(operation, pb.StartAggregationDataUploadResponse)
        to, token = slot.aggregation_protocol_forwarding_info, slot.client_token
        try:
            self.connection.upload(slot.resource, upload)
        except FedbeamError:
            names = {"aggregation": task.aggregation_id, "token": token}
            self.connection.notify(to, protocol.ABORT, pb.Empty(), **names)
            raise
        request = pb.SubmitAggregationResultRequest(resource_name=slot.resource.resource_name)
        joined.add(task.aggregation_id)  # First, as a kill may come before the reply.
        try:
            call(to, protocol.SUBMIT, request, pb.Empty, token=token)
        except RefusedError as error:
            # A server whose tokens work only once refuses the repeat of a submit that it took.
            if not (error.status == 401 and self.connection.may_have_acted):
                raise
            on_warning(f"{error} The update may have counted, so it is not sent again.")

    def _report(self, task: pb.TaskAssignment, code: int) -> None:
        report = pb.ReportTaskResultRequest(
            computation_status_code=code,
            aggregation_id=task.aggregation_id,
            task_name=task.task_name,
        )
        to = self.check_in_response.task_assignment_forwarding_info
        self.connection.notify(to, protocol.REPORT_TASK, report, **self._names())

    def _names(self) -> dict[str, str]:
        return {"population": self.population, "session": self.check_in_response.session_id}


def _read_examples(file: Location, options: StorageOptions) -> list[bytes]:
    shards = all_shards(os.fspath(file)) if isinstance(file, str | os.PathLike) else [file]
    try:
        return [record for shard in shards for record in read_records(read_file(shard, options))]
    except DataError as error:
        if str(file).lower().removesuffix(".gz").endswith((".csv", ".parquet")):
            raise DataError(
                f"{file} is a table, and this device trains on TFRecord files and runs no query. "
                "For analytics, put the file in the round's folder under uploads/."
            ) from None
        raise DataError(
            f"Cannot read examples from {file}: {error}. Give a whole TFRecord file of tf.Examples."
        ) from None
