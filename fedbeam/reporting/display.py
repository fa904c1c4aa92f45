"""Prepares metrics and privacy totals to be shown: numbers to draw, short names and words."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from fedbeam.privacy.accounting import MOST_ROUNDS, Total, round_up
from fedbeam.text import counted

_NON_FINITE = ("NaN", "Infinity", "-Infinity")

_MOST_ELEMENTS = 16
_QUALITY = re.compile("loss|acc|auc|error|precision|recall|perplexity|f1", re.IGNORECASE)
_PLAINEST = re.compile(r"(\A|/|train_|training_)(loss|acc|accuracy)\Z", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"total_rounds|(num_batches|update_non_finite)\Z")


def curves(value: Any) -> dict[str, float]:
    """Returns the numbers to draw for a metric's value, each under a suffix for its label."""
    elements = list(_flattened(value))
    if not elements or any(isinstance(e, str) and e not in _NON_FINITE for e in elements):
        return {}
    numbers = list(map(float, elements))
    if not isinstance(value, list):
        return {"": numbers[0]}
    if len(numbers) > _MOST_ELEMENTS:
        return {"/mean": sum(numbers) / len(numbers)}
    return {f"/{index}": number for index, number in enumerate(numbers)}


def first_non_finite(value: Any) -> str | None:
    return next((element for element in _flattened(value) if element in _NON_FINITE), None)


def tells_quality(name: str) -> bool:
    """Whether a metric measures the model. TFF's running totals do not, as they lag behind."""
    return bool(_QUALITY.search(name.rpartition("/")[2])) and "total_rounds" not in name


def by_interest(names: Iterable[str]) -> list[str]:
    """Returns each name once: first those of the model's quality, and last the bookkeeping."""

    def rank(name: str) -> tuple:
        is_bookkeeping = bool(_BOOKKEEPING.search(name))
        return is_bookkeeping, not tells_quality(name), not _PLAINEST.search(name), name

    return sorted(set(names), key=rank)


def main_metrics(rounds: Iterable[dict[str, Any]], count: int) -> dict[str, str]:
    """Returns the names of these rounds' most important metrics, each with a short form."""
    names = by_interest(name for metrics in rounds for name in metrics)
    names = [n for n in names if not _BOOKKEEPING.search(n)] or names
    return {name: _short_name(name, names[:count]) for name in names[:count]}


def spell_epsilon(epsilon: float) -> str:
    """Returns an epsilon as text, rounded up to four digits."""
    return f"{round_up(epsilon, 4):g}"


def describe_total(total: Total) -> str:
    """Returns what a run has spent of its privacy budget, and has left, as one line."""
    if total.epsilon is None:
        return f"no epsilon is known, as {total.no_bound}"
    parts = [f"epsilon {spell_epsilon(total.epsilon)} at delta {total.delta:g}"]
    if total.max_participations:
        parts.append(f"a client may be in {counted(total.max_participations, 'round')}")
    if total.max_epsilon is None:
        return "; ".join([*parts, "no budget"])
    left = "any number of rounds"
    if total.rounds_left is not None:
        left = counted(total.rounds_left, "round")
    least = "at least " if total.rounds_left == MOST_ROUNDS else ""
    parts.append(f"{least}{left} left in the budget of {total.max_epsilon:g}")
    if total.limited_by_delta:
        parts.append("more rounds need a higher --delta, as their deltas add up")
    return "; ".join(parts)


def _short_name(name: str, names: Collection[str]) -> str:
    parts = name.split("/")
    for start in reversed(range(len(parts))):
        tail = "/".join(parts[start:])
        if not tail.isdigit() and sum(f"/{other}".endswith(f"/{tail}") for other in names) == 1:
            return tail
    return name


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _flattened(item)
    else:
        yield value
