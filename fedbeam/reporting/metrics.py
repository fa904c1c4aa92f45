"""Turns the values of metrics.json into numbers to draw, and its names into short ones."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

NON_FINITE = ("NaN", "Infinity", "-Infinity")

_MOST_ELEMENTS = 16
_QUALITY = re.compile("loss|acc|auc|error|precision|recall|perplexity|f1", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"(num_batches|update_non_finite)\Z")


def curves(value: Any) -> dict[str, float]:
    """A metric's numbers, by the suffix that tells them apart. Text has none."""
    elements = list(_flattened(value))
    if not elements or any(isinstance(e, str) and e not in NON_FINITE for e in elements):
        return {}
    numbers = list(map(float, elements))
    if not isinstance(value, list):
        return {"": numbers[0]}
    if len(numbers) > _MOST_ELEMENTS:
        return {"/mean": sum(numbers) / len(numbers)}
    return {f"/{index}": number for index, number in enumerate(numbers)}


def by_interest(names: Iterable[str]) -> list[str]:
    """Each name once: first the metrics of the model's quality, and last the bookkeeping."""

    def rank(name: str) -> tuple[bool, bool, bool, str]:
        is_quality = bool(_QUALITY.search(name.rpartition("/")[2]))
        return bool(_BOOKKEEPING.search(name)), not is_quality, "total_rounds" in name, name

    return sorted(set(names), key=rank)


def main_metrics(rounds: Iterable[dict[str, Any]], count: int) -> dict[str, str]:
    """The most telling metrics of these rounds, each with a short name."""
    names = by_interest(name for metrics in rounds for name in metrics)
    # With one round to each evaluation, TFF's running totals only repeat the round's own.
    names = [n for n in names if not _BOOKKEEPING.search(n) and "total_rounds" not in n] or names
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
