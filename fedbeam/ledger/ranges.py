"""Reads which rounds a user means."""

import re
from collections.abc import Iterable

from fedbeam.errors import RunError, UsageError
from fedbeam.ledger.run import Run

_PART = re.compile(r"([0-9]{1,9})(?:(-|\u2013|\.\.)([0-9]{0,9}))?")


def select_rounds(
    run: Run, wanted: str | int | Iterable[int] | None, available: range
) -> list[int]:
    """Takes a number, numbers, or text such as `3`, `3-7`, `3-` or `1,4-6`. `None` is all."""
    if wanted is None:
        return list(available)
    if isinstance(wanted, str):
        spans = [_parse(part, wanted, available) for part in wanted.replace(" ", "").split(",")]
    else:
        spans = [range(n, n + 1) for n in ([wanted] if isinstance(wanted, int) else wanted)]
    for round in (end for span in spans for end in (span[0], span[-1])):
        if round not in available:
            has = f"rounds {available[0]} to {available[-1]}" if available else "no rounds yet"
            raise RunError(f"Round {round} is not among those of {run}, which has {has}.")
    return sorted(set().union(*spans))


def _parse(part: str, whole: str, available: range) -> range:
    if match := _PART.fullmatch(part):
        first = int(match[1])
        last = first if not match[2] else int(match[3] or max(first, available.stop - 1))
        if first <= last:
            return range(first, last + 1)
    raise UsageError(f"Cannot read the rounds {whole!r}. Write them as 3, 3-7, 3- or 1,4-6.")
