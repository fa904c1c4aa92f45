"""A run's whole history, as the curves that the report draws."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from fedbeam.reporting.health import RejectionTally
from fedbeam.reporting.metrics import by_interest, curves, tells_quality
from fedbeam.reporting.reading import committed_rounds, read_evaluations, read_many
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.history import RoundResult, round_result
from fedbeam.runs.run import Run

SECTIONS = _QUALITY, _ROUNDS, _OTHER = "Model quality", "Rounds", "Other metrics"

Curve = dict[int, float]
"""By round."""


@dataclasses.dataclass(frozen=True)
class Topic:
    """What one chart is about."""

    section: str
    title: str
    detail: str


class History:
    """It keeps no client's name but the few in `rejections`."""

    def __init__(self, run: Run) -> None:
        expiry = Expiry.read(run)
        self.expired_through = expiry.uploads
        self.rejections = RejectionTally()
        self.rounds: list[RoundResult] = []
        for result in read_many(
            run, lambda round: round_result(run, run.commit(round), expiry), committed_rounds(run)
        ):
            self.rejections.add(result)
            self.rounds.append(dataclasses.replace(result, rejected=None))
        self.evaluations = read_evaluations(run)

    def curves(self) -> dict[Topic, dict[str, Curve]]:
        """For each topic, its curves by label."""
        found: dict[Topic, dict[str, Curve]] = {}
        for round, topic, label, value in self._values():
            for suffix, number in ({} if value is None else curves(value)).items():
                found.setdefault(topic, {}).setdefault(label + suffix, {})[round] = number
        return found

    def _values(self) -> Iterator[tuple[int, Topic, str, Any]]:
        evaluated = [(each.round, each.name, each.metrics) for each in self.evaluations]
        trained = [(result.round, "", result.metrics) for result in self.rounds]
        for prefix, entries in (("Evaluated ", evaluated), ("", trained)):
            for name in by_interest(name for *_, metrics in entries for name in metrics):
                section = _QUALITY if tells_quality(name) else _OTHER
                topic = Topic(section, prefix + name.rpartition("/")[2], name)
                for round, label, metrics in entries:
                    yield round, topic, label, metrics.get(name)
        for result in self.rounds:
            yield from ((result.round, *value) for value in _round_values(result))


_MOVED = Topic(_ROUNDS, "How far the model moved", "L2 distance from the round before")
_PARTICIPATION = Topic(_ROUNDS, "Participation", "accepted uploads")
_REJECTIONS = Topic(_ROUNDS, "Rejections", "uploads that were not counted")
_THROUGHPUT = Topic(_ROUNDS, "Throughput", "uploads a second")
_TIME = Topic(_ROUNDS, "Time", "seconds from listing to commit")


def _round_values(result: RoundResult) -> Iterator[tuple[Topic, str, float | None]]:
    counts, seconds = result.commit.counts, result.commit.seconds
    yield _MOVED, "", result.commit.moved
    yield _PARTICIPATION, "", counts.accepted
    yield _REJECTIONS, "rejected", counts.rejected
    yield _REJECTIONS, "excluded", counts.excluded
    yield _THROUGHPUT, "", (counts.accepted + counts.rejected) / seconds if seconds else None
    yield _TIME, "", seconds
