"""A run's privacy total, and its signs of trouble, in words."""

from typing import TYPE_CHECKING

from fedbeam.privacy.accounting import MOST_ROUNDS, Total, round_up

if TYPE_CHECKING:
    from fedbeam.runs.records import Commit

_FAR = 1.5
"""A count this many times over or under a plan's divisor is a concern."""


def spell_epsilon(epsilon: float) -> str:
    """Returns an epsilon in four digits, and never less than it is."""
    return f"{round_up(epsilon, 4):g}"


def describe_total(total: Total) -> str:
    if total.epsilon is None:
        return f"no epsilon is known, as {total.no_bound}"
    parts = [f"epsilon {spell_epsilon(total.epsilon)} at delta {total.delta:g}"]
    if total.max_participations:
        parts.append(f"a client may be in {_rounds(total.max_participations)}")
    if total.max_epsilon is None:
        return "; ".join([*parts, "no budget"])
    left = "any number of rounds" if total.rounds_left is None else _rounds(total.rounds_left)
    least = "at least " if total.rounds_left == MOST_ROUNDS else ""
    parts.append(f"{least}{left} left in the budget of {total.max_epsilon:g}")
    if total.limited_by_delta:
        parts.append("more rounds need a higher --delta, as their deltas add up")
    return "; ".join(parts)


def divisor_signs(commit: "Commit") -> dict[str, str]:
    """Returns a sentence, by its kind, if a DP plan's divisor is far from a round's count."""
    divisor = commit.spent.event.divisor if commit.spent and commit.spent.event else None
    count = commit.counts.accepted
    if not divisor or 1 / _FAR < count / divisor < _FAR:
        return {}
    text = (
        f"The plan divided the sum of {count:,} clients by its fixed divisor {divisor:g}, so the "
        f"step was {count / divisor:.2g} times their mean. Aim for rounds of about {divisor:g}."
    )
    return {"too few" if count < divisor else "too many": text}


def _rounds(count: int) -> str:
    return f"{count:,} round{'' if count == 1 else 's'}"
