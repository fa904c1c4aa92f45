"""The PTransform that runs simulated clients."""

import dataclasses
from collections.abc import Sequence

import apache_beam as beam

from fedbeam.clients.population import Client
from fedbeam.clients.simulation import SimulatedRound
from fedbeam.storage import map_on_threads
from fedbeam.transforms.round import Spread


@dataclasses.dataclass
class SimulateClients(beam.PTransform):
    """Writes the upload of each of a round's clients, or its reason for having none.

    With `threads`, one worker runs all the clients on that many threads, which needs no shuffle.
    """

    round: SimulatedRound
    clients: Sequence[Client]
    threads: int | None = None

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[None]:
        batches = [self.clients] if self.threads else [[client] for client in self.clients]
        train = beam.Map(_run_clients, self.round, self.threads or 1)
        return begin | "Clients" >> Spread(batches) | "Train" >> train


def _run_clients(clients: Sequence[Client], round: SimulatedRound, threads: int) -> None:
    map_on_threads(round.run_client, clients, threads)
