"""Runs simulated clients: a file of examples in, an ordinary upload out."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Sequence

import apache_beam as beam

from fedbeam.clients.population import Client
from fedbeam.clients.training import PlanTrainer
from fedbeam.errors import DataError, GraphError, MissingFileError
from fedbeam.formats.tfrecord import read_records
from fedbeam.runs import paths, records
from fedbeam.runs.records import Files
from fedbeam.runs.run import Run
from fedbeam.steps.tasks import load_plan
from fedbeam.storage import Folder
from fedbeam.transforms.round import Spread

_lock = threading.Lock()
_trainers: weakref.WeakKeyDictionary[object, PlanTrainer] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Failure:
    """Why a client has no upload."""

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
        """Writes the client's upload, or its reason for having none."""
        try:
            upload = self._train(client)
        except (GraphError, MissingFileError, DataError) as error:
            note = records.dump(Failure(client.name, str(error)))
            name = records.sha256(ascii(client.name).encode())
            self.run.folder.write(f"{self.failures}/{name}.json", note, durable=False)
        else:
            self.run.uploads(self.round).write(f"{client.name}.ckpt", upload, durable=False)

    def _train(self, client: Client) -> bytes:
        examples = {uri: read_records(self.data.read(path)) for uri, path in client.files.items()}
        return load_trainer(self.run).train(examples, self._client_init, self._slice)

    @functools.cached_property
    def _client_init(self) -> bytes | None:
        file = self.start.get(paths.CLIENT_INIT)
        return self.run.read(file) if file else None

    def _slice(self, served_at: str, key: int) -> bytes:
        if (file := self.start.get(paths.slice_name(served_at, key))) is None:
            raise GraphError(f"it asked for slice {key} of {served_at!r}, which is not served")
        return self.run.read(file)


@dataclasses.dataclass
class SimulateClients(beam.PTransform):
    """Runs each of a round's clients."""

    round: SimulatedRound
    clients: Sequence[Client]

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[None]:
        return (
            begin | "Clients" >> Spread(self.clients) | "Train" >> beam.Map(self.round.run_client)
        )


def load_trainer(run: Run) -> PlanTrainer:
    """Returns the trainer of a run's plan, which lives for as long as that plan stays loaded."""
    plan = load_plan(run)
    with _lock:
        if plan not in _trainers:
            _trainers[plan] = PlanTrainer(plan.client_plan, run.config().settings.phase)
        return _trainers[plan]
