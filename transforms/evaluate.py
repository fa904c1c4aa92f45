"""The PTransform that evaluates past rounds."""

import dataclasses
import pickle
from collections.abc import Iterable, Iterator, Sequence

import apache_beam as beam

from fedbeam.clients.population import Client
from fedbeam.clients.simulation import PlanSimulator, SimulatedRound
from fedbeam.runs.records import RoundInputs
from fedbeam.runs.run import Run
from fedbeam.steps.evaluate import Evaluator, evaluate_by_function, failure_notes
from fedbeam.storage import Folder
from fedbeam.transforms.round import Aggregate, Spread
from fedbeam.user_code import ONE_AT_A_TIME

_CLIENTS_IN_A_BATCH = 16

_Batch = tuple[int, RoundInputs, Sequence[Client]]


@dataclasses.dataclass(eq=False)
class EvaluateRounds(beam.PTransform):
    """Runs the same clients on the model of each round, and aggregates their uploads."""

    evaluator: Evaluator
    rounds: Sequence[int]
    data: Folder
    clients: Sequence[Client]

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return (
            begin
            | "Rounds" >> Spread(self.rounds)
            | "Prepare" >> beam.FlatMap(_batches, self.evaluator, self.clients)
            | "Spread" >> beam.Reshuffle()
            | "Clients" >> beam.Map(_run_batch, self.evaluator, self.data)
            | "Gather" >> beam.CombinePerKey(_any_one)
            | "Shards" >> beam.MapTuple(self.evaluator.shards)
            | Aggregate(whole_rounds=True)
            | "Finish" >> beam.Map(self.evaluator.finish)
        )


@dataclasses.dataclass(eq=False)
class EvaluateByFunction(beam.PTransform):
    """Calls a pickled function on the model of each round."""

    run: Run
    rounds: Sequence[int]
    function: bytes
    name: str

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        arguments = (self.run, self.function, self.name)
        return begin | "Rounds" >> Spread(self.rounds) | "Evaluate" >> beam.Map(_call, *arguments)


def _call(round: int, run: Run, function: bytes, name: str) -> None:
    with ONE_AT_A_TIME:
        evaluate_by_function(round, run, pickle.loads(function), name)


def _batches(round: int, evaluator: Evaluator, clients: Sequence[Client]) -> Iterator[_Batch]:
    inputs = evaluator.prepare(round)
    for at in range(0, len(clients), _CLIENTS_IN_A_BATCH):
        yield round, inputs, clients[at : at + _CLIENTS_IN_A_BATCH]


def _run_batch(batch: _Batch, evaluator: Evaluator, data: Folder) -> tuple[int, RoundInputs]:
    round, inputs, clients = batch
    simulated = SimulatedRound(
        evaluator.scratch, round, inputs.files, PlanSimulator(data), failure_notes(round)
    )
    for client in clients:
        simulated.run_client(client)
    return round, inputs


def _any_one(inputs: Iterable[RoundInputs | None]) -> RoundInputs | None:
    """Returns the inputs of one of a round's batches, which all have the same."""
    return next(filter(None, inputs), None)
