"""The PTransform that runs simulated clients."""

import dataclasses
from collections.abc import Sequence

import apache_beam as beam

from fedbeam.clients.population import Client
from fedbeam.clients.simulation import SimulatedRound
from fedbeam.transforms.round import Spread


@dataclasses.dataclass
class SimulateClients(beam.PTransform):
    """Writes the upload of each of a round's clients, or its reason for having none."""

    round: SimulatedRound
    clients: Sequence[Client]

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[None]:
        # Given the bound method, Beam's type inference would read the round's model into the job.
        train = beam.Map(lambda client, round: round.run_client(client), self.round)
        return begin | "Clients" >> Spread(self.clients) | "Train" >> train
