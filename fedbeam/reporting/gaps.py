"""Compares the accuracy that evaluations found with the one that clients report."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fedbeam.reporting.display import tells_quality
from fedbeam.runs.evaluations import Evaluation
from fedbeam.runs.history import read_metrics
from fedbeam.runs.run import Run

_WIDE_GAP = 0.2
_ACCURACY = re.compile(r"accuracy|(?<![a-z])acc(?![a-z])", re.IGNORECASE)


def latest_by_name(evaluations: Iterable[Evaluation]) -> list[Evaluation]:
    """Returns the last point of each curve, the newest first."""
    latest = {each.name: each for each in sorted(evaluations, key=lambda each: each.round)}
    return sorted(latest.values(), key=lambda each: -each.round)


def find_gaps(run: Run, evaluations: Iterable[Evaluation]) -> Iterator[tuple[int, str]]:
    """Yields a round and a sentence for each curve that ends far below the training accuracy.

    Only the end counts, because clients with few classes score high on their own data at first.
    """
    for each in latest_by_name(evaluations):
        if not (evaluated := _accuracies(each.metrics)):
            continue
        trained = _accuracies(read_metrics(run, run.commit(each.round)))
        # Of several, such as top-1 and top-5, each side's lowest is the strictest.
        ours, theirs = min(evaluated), min(trained, default=0)
        if theirs - ours > _WIDE_GAP:
            yield (
                each.round,
                f"Clients report an accuracy of {theirs:.0%}, but the evaluation found {ours:.0%} "
                f"({each.name}). They may overfit, or hold other data than the evaluation does.",
            )


def _accuracies(metrics: Mapping[str, Any]) -> list[float]:
    """Returns each accuracy as a fraction. One above 1 is taken for a percentage."""
    names = (n for n in metrics if tells_quality(n) and _ACCURACY.search(n.rpartition("/")[2]))
    values = (metrics[name] for name in names if isinstance(metrics[name], int | float))
    return [value / 100 if value > 1 else value for value in values if 0 <= value <= 100]
