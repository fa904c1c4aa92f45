"""Whom a round with `--max-participations` would reject, so that they take no place in its goal."""

from fedbeam.runs import participations
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.run import Run

NEEDS_NAME = (
    "has --max-participations, and can count a device only by the name of its key. Write each "
    "line of the --api-key-file as KEY NAME."
)


class Participants:
    """The counts that one round starts from."""

    def __init__(self, run: Run, round: int, config: RoundConfig) -> None:
        self.limit = config.settings.max_participations
        self._counts = participations.counts_before(run, round) if self.limit else None

    def refusal(self, client: str) -> str | None:
        """Returns the reason for which the round would reject this client, if it would."""
        if self.limit and self._counts is not None and self._counts.of([client])[0] >= self.limit:
            return participations.explain_exhausted(self.limit)
        return None
