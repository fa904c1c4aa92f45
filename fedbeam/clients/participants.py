"""Which clients `--max-participations` still lets into a round."""

import itertools

from fedbeam.runs import participations
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.run import Run


class Participants:
    """The counts that one round starts from, so that it gets no upload that it would reject."""

    def __init__(self, run: Run, round: int, config: RoundConfig) -> None:
        self.limit = config.settings.max_participations
        self._counts = participations.counts_before(run, round) if self.limit else None

    def allowed(self, clients: list[str]) -> list[str]:
        """Returns those of the clients that may take part in the round."""
        if self.limit is None or self._counts is None:
            return clients
        return list(itertools.compress(clients, self._counts.of(clients) < self.limit))

    def refusal(self, client: str) -> str | None:
        """Returns the reason for which the round would reject this client, if it would."""
        return None if self.allowed([client]) else participations.explain_exhausted(self.limit)
