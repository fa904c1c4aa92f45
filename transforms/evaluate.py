"""The PTransform that evaluates past rounds."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import apache_beam as beam

from fedbeam.clients.population import Client
from fedbeam.runs.records import RoundInputs
from fedbeam.transforms.evaluating import Evaluator
from fedbeam.transforms.spreading import Spread

_CLIENTS_IN_A_BATCH = 16

_Batch = tuple[int, RoundInputs, Sequence[Client]]


@dataclasses.dataclass(eq=False)
class EvaluateRounds(beam.PTransform):
    """Runs the same clients on the model of each round."""

    evaluator: Evaluator
    rounds: Sequence[int]
    clients: Sequence[Client]

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return (
            begin
            | "Rounds" >> Spread(self.rounds)
            | "Prepare" >> beam.FlatMap(_batches, self.evaluator, self.clients)
            | "Spread" >> beam.Reshuffle()
            | "Clients" >> beam.Map(_run_batch, self.evaluator)
            | "Gather" >> beam.CombinePerKey(_any_one)
            | "Finish" >> beam.MapTuple(self.evaluator.finish)
        )


def _batches(round: int, evaluator: Evaluator, clients: Sequence[Client]) -> Iterator[_Batch]:
    start = evaluator.prepare(round)
    for at in range(0, len(clients), _CLIENTS_IN_A_BATCH):
        yield round, start, clients[at : at + _CLIENTS_IN_A_BATCH]


def _run_batch(batch: _Batch, evaluator: Evaluator) -> tuple[int, RoundInputs]:
    round, start, clients = batch
    evaluator.run_clients(round, start, clients)
    return round, start


def _any_one(starts: Iterable[RoundInputs | None]) -> RoundInputs | None:
    """All of a round's batches have the same start."""
    return next(filter(None, starts), None)
