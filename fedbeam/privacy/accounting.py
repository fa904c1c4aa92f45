"""The privacy that each round spends, and the total (epsilon, delta) of a run.

dp-accounting does the accounting. It takes a second to import, so only `Ledger.bound` and its
callers load it, and a commit keeps their result for readers.
"""

import bisect
import collections
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Literal

DELTA = 1e-6
"""By default, the delta at which a run's epsilon is stated."""
MOST_ROUNDS = 1_000_000
"""A budget that allows more rounds is said to allow this many."""

_MARGIN = 1 + 1e-6
"""Covers the rounding of a clip in float32, and that of the accountant."""
_LARGEST_EPSILON = 1e12
_LARGEST_COMPOSED = 100.0
"""Releases with a larger epsilon gain nothing from an accountant, and overflow it."""
_GRID_STEPS = 32


@dataclasses.dataclass(frozen=True)
class Event:
    """What one round releases about a client.

    A "gaussian" round and a "tree" round, as in DP-FTRL, hide whether one client's update was
    replaced by zeros. A "release" hides whether it was replaced by any other update.
    """

    kind: Literal["gaussian", "tree", "release", "unbounded"]
    noise_multiplier: float = 0.0
    epsilon: float = 0.0
    delta: float = 0.0
    why: str = ""
    """Why no bound holds, as part of a sentence."""
    step: int = 0
    """A tree round's place among the tree's leaves, from 1."""
    divisor: float | None = None
    """What the noisy sum is divided by, if that is not the number of clients."""
    not_covered: tuple[str, ...] = ()
    """The metrics and state that the round publishes with no noise."""

    @classmethod
    def gaussian(cls, *multipliers: float) -> "Event":
        """Returns the event of Gaussian noise on one sum, or on several."""
        if not all(0 < each < math.inf for each in multipliers):
            return cls.unbounded("its noise multiplier is 0")
        return cls("gaussian", _compose((each, 1) for each in multipliers))

    @classmethod
    def release(cls, epsilon: float, delta: float) -> "Event":
        """Returns the event of a round that is known only to be (epsilon, delta)-DP."""
        if not epsilon < _LARGEST_EPSILON:
            return cls.unbounded("its epsilon turns the noise off")
        return cls("release", epsilon=epsilon, delta=delta)

    @classmethod
    def unbounded(cls, why: str) -> "Event":
        return cls("unbounded", why=why)


NO_NOISE = Event.unbounded("it has rounds with no noise")
_MIXED = "its rounds hide different things, a zeroed client and a replaced one, which do not add up"
_REPEATED = "its DP-FTRL state was set back or changed, so noise was used twice"


@dataclasses.dataclass(frozen=True)
class Total:
    """What a run has spent, and what it may still spend. This is `privacy` in `status --json`."""

    epsilon: float | None
    """`None` where no bound is known."""
    delta: float
    max_epsilon: float | None = None
    max_participations: int | None = None
    rounds_left: int | None = None
    """How many more rounds the budget allows. `None` if it sets no limit on them."""
    no_bound: str | None = None
    """Why `epsilon` is `None`."""
    neighbours: Literal["zero-out", "replace-one"] = "zero-out"
    not_covered: tuple[str, ...] = ()
    limited_by_delta: bool = False
    """Whether a round after those left would take the sum of the releases' deltas too high."""


@dataclasses.dataclass(frozen=True)
class Ledger:
    """All the rounds that a run and its ancestors have released. Its size does not grow."""

    events: tuple[tuple[Event, int], ...] = ()
    """Each distinct event, with its number of rounds."""
    uncounted: int = 0
    """The number of rounds that ran with no limit on participation."""
    counted: int = 0
    """Of the remaining rounds, the most that one client can have been in."""
    leaves: int = 0
    """The size of the tree, for DP-FTRL."""

    def add(self, event: Event, max_participations: int | None = None, rounds: int = 1) -> "Ledger":
        """Returns the ledger after more rounds with this event."""
        if not rounds:
            return self
        leaves, uncounted, counted = self.leaves, self.uncounted, self.counted
        if event.kind == "tree":
            trees = {e.noise_multiplier for e, _ in self.events if e.kind == "tree"}
            if event.step <= leaves or trees - {event.noise_multiplier}:
                event = Event.unbounded(_REPEATED)
            leaves = max(leaves, event.step + rounds - 1)
        if max_participations is None:
            uncounted += rounds
        else:
            counted = max(counted, min(counted + rounds, max_participations))
        events = collections.Counter(dict(self.events))
        events[dataclasses.replace(event, step=0, divisor=None, not_covered=())] += rounds
        return Ledger(tuple(events.items()), uncounted, counted, leaves)

    @property
    def no_bound(self) -> str | None:
        """Why these rounds have no bound, if they have none."""
        kinds = {event.kind == "release" for event, _ in self.events}
        reasons = (event.why for event, _ in self.events if event.kind == "unbounded")
        return next(reasons, _MIXED if len(kinds) > 1 else None)

    def total(
        self,
        upcoming: Event,
        delta: float,
        max_epsilon: float | None,
        max_participations: int | None,
    ) -> Total:
        """Returns what is spent, and how many rounds with the event `upcoming` are left."""
        why = self.add(upcoming, max_participations).no_bound
        epsilon, at_delta = (math.inf, delta) if why else self.bound(delta)
        if math.isinf(epsilon):
            why = why or "its noise is too small to hide anything"

        def exceeds(rounds: int) -> bool:
            assert max_epsilon is not None
            return not self.add(upcoming, max_participations, rounds).is_within(max_epsilon, delta)

        left, by_delta = None, False
        if max_epsilon is not None:
            left = 0 if why else _first(exceeds, MOST_ROUNDS + 1) - 1
            if upcoming.kind == "release":
                by_delta = self.add(upcoming, max_participations, left + 1).bound(delta)[1] > delta
            if left == MOST_ROUNDS and max_participations and upcoming.kind != "tree":
                left = None
        return Total(
            epsilon=None if why else epsilon,
            delta=at_delta,
            max_epsilon=max_epsilon,
            max_participations=max_participations,
            rounds_left=left,
            no_bound=why,
            neighbours="replace-one" if upcoming.kind == "release" else "zero-out",
            not_covered=upcoming.not_covered,
            limited_by_delta=by_delta,
        )

    def bound(self, delta: float) -> tuple[float, float]:
        """Returns the rounds' epsilon at this delta, and the delta.

        Releases spend deltas of their own. Once those add up to more, their sum is the delta.
        """
        if self.no_bound:
            return math.inf, delta
        if not self.events:
            return 0.0, delta
        if self._has_releases():
            return self._bound_releases(delta)
        delta_at = _gaussian_curve(self._noise_multiplier())
        return _least(lambda epsilon: delta_at(epsilon) <= delta), delta

    def is_within(self, epsilon: float, delta: float) -> bool:
        if self.events and not (self.no_bound or self._has_releases()):
            return _gaussian_curve(self._noise_multiplier())(epsilon) <= delta
        spent = self.bound(delta)
        return spent[0] <= epsilon and spent[1] <= delta

    def _has_releases(self) -> bool:
        return any(event.kind == "release" for event, _ in self.events)

    def _costliest(self, kind: str, cost: Callable[[Event], float]) -> list[tuple[Event, int]]:
        """Returns the costliest rounds of a kind, as many as one client can have been in."""
        room, found = self.uncounted + self.counted, []
        for event, count in sorted(self.events, key=lambda each: -cost(each[0])):
            if event.kind == kind and room:
                found.append((event, min(count, room)))
                room -= found[-1][1]
        return found

    def _noise_multiplier(self) -> float:
        """Returns the multiplier of one Gaussian release that is as private as all the rounds."""
        parts = [
            (event.noise_multiplier, count)
            for event, count in self._costliest("gaussian", lambda event: -event.noise_multiplier)
        ]
        for event, rounds in self._costliest("tree", lambda event: 0):
            # The worst case: at each level, a client's rounds lie below as few nodes as possible.
            levels = range(self.leaves.bit_length())
            parts += [(event.noise_multiplier, rounds * min(rounds, 1 << n)) for n in levels]
        return _compose(parts)

    def _bound_releases(self, delta: float) -> tuple[float, float]:
        by_epsilon = self._costliest("release", lambda event: event.epsilon)
        by_delta = self._costliest("release", lambda event: event.delta)
        summed = _sum((event.epsilon, count) for event, count in by_epsilon)
        own_delta = _sum((event.delta, count) for event, count in by_delta)
        largest = by_epsilon[0][0].epsilon
        if own_delta >= delta or largest > _LARGEST_COMPOSED:
            return summed, max(own_delta, delta)
        from dp_accounting.pld import common
        from dp_accounting.pld import privacy_loss_distribution as pld

        # Each release is pure epsilon-DP except with probability delta, and those deltas add up.
        grid = largest if len(by_epsilon) == 1 else largest / _GRID_STEPS
        composed = pld.identity(value_discretization_interval=grid)
        for event, count in by_epsilon:
            one = pld.from_privacy_parameters(
                common.DifferentialPrivacyParameters(event.epsilon), grid
            )
            composed = composed.compose(one.self_compose(count))
        return min(summed, _MARGIN * composed.get_epsilon_for_delta(delta - own_delta)), delta


def pick_noise_multiplier(
    ledger: Ledger, rounds: int, max_epsilon: float, delta: float, max_participations: int | None
) -> float | None:
    """Returns the least multiplier, to four digits, at which `rounds` more fit the budget."""

    def fits(multiplier: float) -> bool:
        after = ledger.add(Event.gaussian(multiplier), max_participations, rounds)
        return after.is_within(max_epsilon, delta)

    least = _least(fits)
    return None if math.isinf(least) else round_up(least * _MARGIN, 4)


def round_up(value: float, digits: int) -> float:
    """Returns a non-negative number, rounded up to that many significant digits."""
    text = f"{value:.{digits - 1}e}"
    if float(text) >= value:
        return float(text)
    mantissa, exponent = text.replace(".", "").split("e")
    return float(f"{int(mantissa) + 1}e{int(exponent) - digits + 1}")


def _compose(multipliers: Iterable[tuple[float, int]]) -> float:
    """Returns the multiplier of one Gaussian release that equals these, each with its count."""
    parts = list(multipliers)
    least = min(multiplier for multiplier, _ in parts)
    return least / math.sqrt(sum(count * (least / each) ** 2 for each, count in parts))


def _sum(values: Iterable[tuple[float, int]]) -> float:
    """Returns the sum of value times count, to 15 digits, so that 3 times 0.1 is 0.3."""
    return float(f"{sum(value * count for value, count in values):.15g}")


def _gaussian_curve(multiplier: float) -> Callable[[float], float]:
    """Returns the exact delta of a Gaussian release, as a function of epsilon."""
    if multiplier < _LARGEST_EPSILON**-0.5:
        return lambda epsilon: 1.0
    from dp_accounting.pld.privacy_loss_mechanism import GaussianPrivacyLoss

    loss = GaussianPrivacyLoss(min(multiplier, _LARGEST_EPSILON) / _MARGIN)
    return lambda epsilon: float(loss.get_delta_for_epsilon(epsilon))


def _least(holds: Callable[[float], bool]) -> float:
    """Returns the least number for which `holds` is true, by bisection. It errs upward."""
    low, high = 0.0, 1.0
    if holds(low):
        return low
    while not holds(high):
        low, high = high, 4 * high
        if high > _LARGEST_EPSILON:
            return math.inf
    while high - low > 1e-9 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _first(holds: Callable[[int], bool], limit: int) -> int:
    """Returns the least count from 1 for which `holds` is true, or else the limit."""
    high = 1
    while high < limit and not holds(high):
        high *= 2
    unknown = range(high // 2 + 1, min(high, limit))
    return unknown.start + bisect.bisect(unknown, False, key=holds)
