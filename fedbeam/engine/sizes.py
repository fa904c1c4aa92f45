"""Rejects updates that are absurdly large beside the others of their round.

This catches accidents, such as a client whose training diverged. It does not stop a careful attack.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from fedbeam.formats.update import Update

ABSURD_FACTOR = 1e6
"""No weight or example count may be more than this many times the others' median."""
MODEL_SHARE = 0.1
"""A delta whose norm is at most this share of the model's is never rejected."""


class DeltaReader(Protocol):
    """Finds the change that an update makes, for a report that compares a round's updates."""

    weight: str | None
    """The update's own scalar that its delta is divided by."""

    def read(self, update: Update) -> tuple[list[np.ndarray], float, float | None]:
        """Returns the delta's tensors, that weight or else 1, and the number of examples."""


@dataclasses.dataclass(frozen=True)
class SizeRule:
    """Rejects a size that is over `factor` times the median of the others' nonzero ones."""

    column: int
    """The size's place among those that the validator measures."""
    factor: float
    reason: str
    floor: Callable[[], float] = lambda: 0.0
    """Returns the size up to which the rule does not apply. Called only if a size is too large."""


def count_rule(column: int, name: str) -> SizeRule:
    return SizeRule(column, ABSURD_FACTOR, f"{name} is over a million times the others' median")


def delta_rule(column: int, factor: float, model_norm: Callable[[], float]) -> SizeRule:
    reason = f"its delta is over {factor:g} times the others' median, and over a tenth of the model"
    return SizeRule(column, factor, reason, lambda: MODEL_SHARE * model_norm())


def find_outliers(sizes: np.ndarray, rules: Sequence[SizeRule]) -> dict[int, str]:
    """Returns the reason for each row of `sizes` that breaks a rule.

    The rules are applied until the remaining rows pass them all, as if the rest had never come.
    """
    rejected: dict[int, str] = {}
    rows = np.arange(len(sizes))
    while True:
        for rule in rules:
            column = sizes[rows, rule.column]
            with np.errstate(over="ignore"):
                too_large = column > rule.factor * median_of_others(column)
            if too_large.any():
                too_large &= column > rule.floor()
            if too_large.any():
                rejected |= dict.fromkeys(rows[too_large].tolist(), rule.reason)
                rows = rows[~too_large]
                break
        else:
            return rejected


def median_of_others(sizes: np.ndarray) -> np.ndarray:
    """Returns, for each nonzero size, the median of the other nonzero ones; or else infinity."""
    medians = np.full(len(sizes), np.inf)
    nonzero = np.flatnonzero(sizes)
    if len(nonzero) > 1:
        order = nonzero[np.argsort(sizes[nonzero])]
        ordered, ranks, others = sizes[order], np.arange(len(order)), len(order) - 1
        # Without the size of some rank, those above it move down by one.
        low, high = (ordered[at + (ranks <= at)] for at in ((others - 1) // 2, others // 2))
        medians[order] = low / 2 + high / 2
    return medians
