"""Simulated clients: each makes an ordinary upload, by the plan's graph or by a function."""

import dataclasses
import functools
import threading
import weakref
from typing import ClassVar, Protocol

from fedbeam.clients.population import Client
from fedbeam.clients.protocol import MODEL_SUFFIX
from fedbeam.clients.training import PlanTrainer
from fedbeam.clients.workers import TrainingFunction
from fedbeam.compression import Buffer
from fedbeam.errors import DataError, GraphError, MissingFileError
from fedbeam.formats.tfrecord import read_records
from fedbeam.runs import paths, records
from fedbeam.runs.records import ClientConfig, Files
from fedbeam.runs.run import Run
from fedbeam.steps.tasks import load_plan
from fedbeam.storage import Folder

_lock = threading.Lock()
_trainers: weakref.WeakKeyDictionary[object, PlanTrainer] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Failure:
    """Why a client has no upload."""

    client: str
    reason: str


class Simulator(Protocol):
    """How simulated clients train."""

    suffix: ClassVar[str]
    """What follows a client's name in the name of its upload."""

    @property
    def folders(self) -> list[Folder]:
        """The folders that the clients read, other than the run's."""

    def train(self, round: "SimulatedRound", client: Client) -> Buffer:
        """Returns the client's upload."""


@dataclasses.dataclass(frozen=True)
class SimulatedRound:
    """What a worker needs to run any client of one round. It holds references, not tensors."""

    run: Run
    round: int
    start: Files
    simulator: Simulator
    failures: str
    """The run's folder in which a failing client leaves its reason."""

    def run_client(self, client: Client) -> None:
        """Writes the client's upload, or its reason for having none."""
        try:
            upload = self.simulator.train(self, client)
        except (GraphError, MissingFileError, DataError) as error:
            note = records.dump(Failure(client.name, str(error)))
            name = records.sha256(ascii(client.name).encode())
            self.run.folder.write(f"{self.failures}/{name}.json", note, durable=False)
        else:
            name = client.name + self.simulator.suffix
            self.run.uploads(self.round).write(name, upload, durable=False)

    @functools.cached_property
    def client_init(self) -> bytes | None:
        file = self.start.get(paths.CLIENT_INIT)
        return self.run.read(file) if file else None

    @functools.cached_property
    def client_config(self) -> ClientConfig:
        return self.run.client_config()

    @functools.cached_property
    def trainer(self) -> PlanTrainer:
        return load_trainer(self.run)

    def read_slice(self, served_at: str, key: int) -> bytes:
        if (file := self.start.get(paths.slice_name(served_at, key))) is None:
            raise GraphError(f"it asked for slice {key} of {served_at!r}, which is not served")
        return self.run.read(file)


@dataclasses.dataclass(frozen=True)
class PlanSimulator:
    """Runs the plan's client graph on each client's files in `data`."""

    data: Folder
    suffix: ClassVar[str] = ".ckpt"

    @property
    def folders(self) -> list[Folder]:
        return [self.data]

    def train(self, round: SimulatedRound, client: Client) -> Buffer:
        examples = {
            uri: [record for path in shards for record in read_records(self.data.read(path))]
            for uri, shards in client.files.items()
        }
        update = round.trainer.train(examples, round.client_init, round.read_slice)
        return round.trainer.encode(update)


@dataclasses.dataclass(frozen=True)
class FunctionSimulator:
    """Calls a user's function for each client of a model run."""

    function: TrainingFunction
    seed: int
    suffix: ClassVar[str] = MODEL_SUFFIX
    folders: ClassVar[list[Folder]] = []

    def train(self, round: SimulatedRound, client: Client) -> Buffer:
        model, model_id = round.client_init or b"", round.start[paths.CLIENT_INIT].sha256
        arguments = (round.client_config, round.round, client.name, self.seed)
        return self.function.make_upload(model, model_id, *arguments)


def load_trainer(run: Run) -> PlanTrainer:
    """Returns the trainer of a run's plan, which lives for as long as that plan stays loaded."""
    plan = load_plan(run)
    with _lock:
        if plan not in _trainers:
            _trainers[plan] = PlanTrainer(plan.client_plan, run.config().settings.phase)
        return _trainers[plan]
