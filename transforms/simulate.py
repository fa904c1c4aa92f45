"""Runs simulated clients: a file of examples in, an ordinary upload out."""

import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import apache_beam as beam

from fedbeam import checkpoints
from fedbeam.engine.plan import Plan
from fedbeam.errors import DataError, GraphError, MissingFileError
from fedbeam.formats.tfrecord import read_records
from fedbeam.runs import paths, records
from fedbeam.runs.records import Files, StoredFile
from fedbeam.runs.run import Run
from fedbeam.steps.tasks import load_plan
from fedbeam.storage import Folder
from fedbeam.transforms.spreading import Spread

if TYPE_CHECKING:
    from fedbeam.clients.graphs.runner import ClientRunner

EVERY_COLLECTION = ""

_lock = threading.Lock()
_client_inits: dict[str, bytes] = {}


@dataclasses.dataclass(frozen=True)
class Client:
    name: str
    files: Mapping[str, str]
    """For each collection URI, or for EVERY_COLLECTION, a path within the data folder."""

    @property
    def upload(self) -> str:
        return f"{self.name}.ckpt"


@dataclasses.dataclass(frozen=True)
class Failure:
    client: str
    reason: str


@dataclasses.dataclass(frozen=True)
class SimulatedRound:
    """What a worker needs to run any client of one round. It holds references, not tensors."""

    run: Run
    round: int
    start: Files
    data: Folder
    failures: str
    """The run's folder in which a failing client leaves its reason."""

    def run_client(self, client: Client) -> None:
        try:
            upload = self._train(client)
        except (GraphError, MissingFileError, DataError) as error:
            note = records.dump(Failure(client.name, str(error)))
            name = records.sha256(ascii(client.name).encode())
            self.run.folder.write(f"{self.failures}/{name}.json", note, durable=False)
        else:
            path = f"{paths.uploads(self.round)}/{client.upload}"
            self.run.folder.write(path, upload, durable=False)

    def _train(self, client: Client) -> bytes:
        examples = {uri: read_records(self.data.read(path)) for uri, path in client.files.items()}
        update = load_client_runner(self.run).run(
            lambda uri: examples.get(uri, examples.get(EVERY_COLLECTION, [])),
            _client_init(self.run, self.start.get(paths.CLIENT_INIT)),
            self._slice,
        )
        # A V1 plan names a secure tensor with the ":0", and a V2 plan without it.
        suffix = ":0" if self.run.config().settings.phase == "v2" else ""
        secure = {name.removesuffix(suffix): tensor for name, tensor in update.secure.items()}
        return checkpoints.encode({**update.plain, **secure})

    def _slice(self, served_at: str, key: int) -> bytes:
        if (file := self.start.get(paths.slice_name(served_at, key))) is None:
            raise GraphError(f"it asked for slice {key} of {served_at!r}, which is not served")
        return self.run.read(file)


@dataclasses.dataclass
class SimulateClients(beam.PTransform):
    """Writes each client's upload, or its reason for having none."""

    round: SimulatedRound
    clients: Sequence[Client]

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[None]:
        return (
            begin | "Clients" >> Spread(self.clients) | "Train" >> beam.Map(self.round.run_client)
        )


def load_client_runner(run: Run) -> "ClientRunner":
    """Each process builds one for a plan. Imports TensorFlow."""
    with _lock:
        return _runner(load_plan(run))


@functools.lru_cache(maxsize=1)
def _runner(plan: Plan) -> "ClientRunner":
    from fedbeam.clients.graphs.runner import ClientRunner

    return ClientRunner(plan.client_plan)


def _client_init(run: Run, file: StoredFile | None) -> bytes | None:
    """Each process reads it once a round."""
    if file is None:
        return None
    with _lock:
        if file.sha256 not in _client_inits:
            _client_inits.clear()
            _client_inits[file.sha256] = run.read(file)
        return _client_inits[file.sha256]
