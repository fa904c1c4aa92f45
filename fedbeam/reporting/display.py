"""Prepares metrics and names to be shown: numbers to draw, short names and safe text."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

_NON_FINITE = ("NaN", "Infinity", "-Infinity")

_MOST_ELEMENTS = 16
_QUALITY = re.compile("loss|acc|auc|error|precision|recall|perplexity|f1", re.IGNORECASE)
_PLAINEST = re.compile(r"(\A|/|train_|training_)(loss|acc|accuracy)\Z", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"total_rounds|(num_batches|update_non_finite)\Z")


def curves(value: Any) -> dict[str, float]:
    """Returns a metric's numbers, by the suffix that tells them apart. Text has none."""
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
    """Returns the names of these rounds' most telling metrics, each with a short form."""
    names = by_interest(name for metrics in rounds for name in metrics)
    names = [n for n in names if not _BOOKKEEPING.search(n)] or names
    return {name: _short_name(name, names[:count]) for name in names[:count]}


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
