"""Finds the signs of trouble that `status` and `report` show."""

import collections
import dataclasses
import re
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fedbeam.reporting.display import first_non_finite, tells_quality
from fedbeam.runs.evaluations import Evaluation
from fedbeam.runs.history import RoundResult, read_metrics
from fedbeam.runs.records import Commit
from fedbeam.runs.run import Run
from fedbeam.runs.stalls import ROUNDS_COMPARED, commit_time, read_stall, spell_duration, stall_age

_FEWEST_COMPARED = 3
_JUMP_FACTOR, _DIVISOR_FACTOR = 3.0, 1.5
_REJECTED_SHARE, _ACCURACY_GAP = 0.25, 0.2
_ACCURACY = re.compile(r"accuracy|(?<![a-z])acc(?![a-z])", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Concern:
    """A sign of trouble in one round."""

    round: int
    text: str


def list_concerns(
    run: Run, rounds: Sequence[RoundResult], evaluations: Sequence[Evaluation]
) -> list[Concern]:
    """Returns the signs of trouble in these rounds and evaluations, in the rounds' order."""
    found = [*_in_rounds(rounds), *_in_evaluations(run, evaluations)]
    return sorted(found, key=lambda concern: concern.round)


def find_stall(run: Run, commits: Sequence[Commit]) -> Iterator[Concern]:
    """Yields a concern if a driver found the open round overdue, or it is far older than usual."""
    round, times = commits[-1].round + 1, list(map(commit_time, commits))
    age = time.time() - times[-1]
    if read_stall(run) == round:
        cause = "and its driver found it short of uploads. Check the clients"
    elif len(times) >= _FEWEST_COMPARED and age > stall_age(times):
        cause = "over ten times as long as usual. Unless training is over, check its driver"
    else:
        return
    yield Concern(round, f"The round has stalled: it is {spell_duration(age)} old, {cause}.")


def latest_by_name(evaluations: Iterable[Evaluation]) -> list[Evaluation]:
    """Returns the last evaluation of each name, the newest first."""
    latest = {each.name: each for each in sorted(evaluations, key=lambda each: each.round)}
    return sorted(latest.values(), key=lambda each: -each.round)


def _in_rounds(rounds: Sequence[RoundResult]) -> Iterator[Concern]:
    """Yields each sign of trouble once, in the round where it starts."""
    moves: collections.deque[float] = collections.deque(maxlen=ROUNDS_COMPARED)
    before: dict[str, str] = {}
    for result in rounds:
        found = _signs(result, statistics.median(moves) if len(moves) >= _FEWEST_COMPARED else 0)
        yield from (Concern(result.round, found[kind]) for kind in found if kind not in before)
        before = found
        if result.commit.moved is not None:
            moves.append(result.commit.moved)


def _signs(result: RoundResult, usual_move: float) -> dict[str, str]:
    """Returns a sentence for each kind of trouble in a round."""
    signs = {}
    counts, moved, spent = result.commit.counts, result.commit.moved or 0, result.commit.spent
    if 0 < _JUMP_FACTOR * usual_move < moved:
        signs["jump"] = (
            f"The model moved {moved / usual_move:,.1f} times as far as usual. "
            f"See `fedbeam status RUN --round {result.round} --outliers`."
        )
    read = counts.accepted + counts.rejected
    if counts.rejected > _REJECTED_SHARE * read:
        signs["rejections"] = (
            f"{counts.rejected:,} of {read:,} uploads were rejected. "
            f"See `fedbeam status RUN --round {result.round}`."
        )
    divisor = spent.event.divisor if spent and spent.event else None
    if divisor and not 1 / _DIVISOR_FACTOR < (ratio := counts.accepted / divisor) < _DIVISOR_FACTOR:
        signs["too few" if ratio < 1 else "too many"] = (
            f"The plan divided the sum of {counts.accepted:,} clients by its fixed divisor "
            f"{divisor:g}, so the step was {ratio:.2g} times their mean. "
            f"Aim for rounds of about {divisor:g}."
        )
    for name, value in result.metrics.items():
        if found := first_non_finite(value):
            verb = "holds" if isinstance(value, list) else "is"
            signs.setdefault("non-finite", f"The metric {name} {verb} {found}.")
    return signs


def _in_evaluations(run: Run, evaluations: Iterable[Evaluation]) -> Iterator[Concern]:
    """Yields a concern where the evaluated accuracy is far below the one that clients report.

    Only the latest counts, because clients with few classes score high on their own data at first.
    """
    for each in latest_by_name(evaluations):
        if not (accuracies := _accuracies(each.metrics)):
            continue
        # Of several, such as top-1 and top-5, each side's lowest is the strictest.
        evaluated = min(accuracies)
        reported = min(_accuracies(read_metrics(run, run.commit(each.round))), default=0)
        if reported - evaluated > _ACCURACY_GAP:
            yield Concern(
                each.round,
                f"Clients report an accuracy of {reported:.0%}, but the evaluation found "
                f"{evaluated:.0%} ({each.name}). They may overfit, or hold other data than the "
                "evaluation does.",
            )


def _accuracies(metrics: Mapping[str, Any]) -> list[float]:
    """Returns each accuracy as a fraction. One above 1 is taken for a percentage."""
    names = (n for n in metrics if tells_quality(n) and _ACCURACY.search(n.rpartition("/")[2]))
    values = (metrics[name] for name in names if isinstance(metrics[name], int | float))
    return [value / 100 if value > 1 else value for value in values if 0 <= value <= 100]
