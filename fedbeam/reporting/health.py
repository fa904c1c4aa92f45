"""Signs of trouble in a run's rounds."""

import collections
import dataclasses
import statistics
from collections.abc import Iterator, Sequence

from fedbeam.reporting.metrics import first_non_finite
from fedbeam.runs.history import RoundResult

_JUMP = 3.0
_ROUNDS_COMPARED, _FEWEST_COMPARED = 10, 3
_REJECTED_SHARE = 0.25
_EXAMPLES = 3


@dataclasses.dataclass(frozen=True)
class Concern:
    round: int
    text: str


@dataclasses.dataclass
class Rejections:
    """The uploads that were rejected for one reason."""

    reason: str
    count: int = 0
    last_round: int = 0
    clients: list[str] = dataclasses.field(default_factory=list)
    """A few of the latest."""


class RejectionTally:
    def __init__(self) -> None:
        self._groups: dict[str, Rejections] = {}

    def add(self, result: RoundResult) -> None:
        """Takes the rounds in order."""
        for client, reason in (result.rejected or {}).items():
            group = self._groups.setdefault(reason, Rejections(reason))
            group.count, group.last_round = group.count + 1, result.round
            if client not in group.clients:
                group.clients = [*group.clients, client][-_EXAMPLES:]

    def commonest_first(self) -> list[Rejections]:
        return sorted(self._groups.values(), key=lambda group: (-group.count, group.reason))


def find_concerns(rounds: Sequence[RoundResult]) -> Iterator[Concern]:
    """Trouble that lasts is named in the round where it starts."""
    moves: collections.deque[float] = collections.deque(maxlen=_ROUNDS_COMPARED)
    before: dict[str, str] = {}
    for result in rounds:
        found = _signs(result, statistics.median(moves) if len(moves) >= _FEWEST_COMPARED else 0)
        yield from (Concern(result.round, found[sign]) for sign in found if sign not in before)
        before = found
        if result.commit.moved is not None:
            moves.append(result.commit.moved)


def _signs(result: RoundResult, usual_move: float) -> dict[str, str]:
    signs = {}
    counts, moved = result.commit.counts, result.commit.moved or 0
    if 0 < _JUMP * usual_move < moved:
        signs["jump"] = (
            f"The model moved {moved / usual_move:,.1f} times as far as usual. "
            f"See `fedbeam status RUN --round {result.round} --outliers`."
        )
    if counts.rejected > _REJECTED_SHARE * (read := counts.accepted + counts.rejected):
        signs["rejections"] = (
            f"{counts.rejected:,} of {read:,} uploads were rejected. "
            f"See `fedbeam status RUN --round {result.round}`."
        )
    for name, value in result.metrics.items():
        if found := first_non_finite(value):
            verb = "holds" if isinstance(value, list) else "is"
            signs.setdefault("non-finite", f"The metric {name} {verb} {found}.")
    return signs
