"""How much noise a private group-by needs, and which of its groups may be released.

Neighbouring inputs differ by replacing one client. The formulas are those of Federated Compute's
`fedsql_dp_group_by`, so that a plan means here what it means to the devices that accept it.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

Mode = Literal["open", "closed", "selection"]

NO_NOISE = 1e20
"""An epsilon of this or more turns noise and thresholds off."""
_LARGEST_EXPONENT = 700.0


@dataclasses.dataclass(frozen=True)
class Bounds:
    """What one client may add to one sum: in each group, and by two norms over all groups."""

    linf: float = math.inf
    l1: float = math.inf
    l2: float = math.inf

    @property
    def largest(self) -> float:
        """The most that a client can add to one group."""
        return min(self.linf, self.l1, self.l2)


@dataclasses.dataclass(frozen=True)
class SumNoise:
    """The noise on one sum."""

    mechanism: Literal["laplace", "gaussian"]
    scale: float
    """Laplace's b, or the Gaussian's standard deviation."""
    threshold: float | None = None
    """In open mode, what the noisy sum must reach for its group to be released."""
    margin: float = 0.0
    """How far that threshold lies above what one client can add."""

    @property
    def stddev(self) -> float:
        return self.scale * (math.sqrt(2) if self.mechanism == "laplace" else 1)


@dataclasses.dataclass(frozen=True)
class Selection:
    """Keeps a group by its number of contributors (Desfontaines et al., 2022)."""

    minimum: int
    epsilon: float
    delta: float
    """Epsilon and delta are those of one group."""

    def probabilities(self, most: int) -> np.ndarray:
        """Returns the probability of keeping a group of 0, 1, and so on to `most` contributors."""
        table = np.ones(most + 1)
        table[: self.minimum] = 0
        rising = list(itertools.islice(self._rising(), max(most + 1 - self.minimum, 0)))
        table[self.minimum :][: len(rising)] = rising
        return table

    def _rising(self) -> Iterator[float]:
        growth, p = math.exp(min(self.epsilon, _LARGEST_EXPONENT)), 0.0
        while (p := min(growth * p + self.delta, 1 - (1 - p - self.delta) / growth)) < 1:
            yield p


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The noise on each of a release's sums, and how its groups are selected."""

    sums: tuple[SumNoise, ...]
    selection: Selection | None


def calibrate(
    mode: Mode,
    epsilon: float,
    delta: float,
    max_groups: int,
    bounds: Sequence[Bounds],
    minimum: int = 1,
) -> Calibration:
    """Returns the noise that makes one release (epsilon, delta)-private.

    Args:
        mode: "open" needs each sum's `linf`. The others need any one bound.
        epsilon, delta: The budget of the whole release.
        max_groups: The most groups that one client adds to.
        bounds: One for each sum. Only in selection mode may there be none.
        minimum: For selection, the fewest contributors that a released group may have.
    """
    selection = None
    if mode == "selection":
        epsilon, delta = epsilon / 2, delta / 2
        selection = Selection(minimum, epsilon / max_groups, _share(delta, max_groups))
    epsilon, delta = epsilon / (len(bounds) or 1), delta / (len(bounds) or 1)
    sums = (_sum_noise(epsilon, delta, max_groups, each, mode == "open") for each in bounds)
    return Calibration(tuple(sums), selection)


def _sum_noise(
    epsilon: float, delta: float, groups: int, bounds: Bounds, is_open: bool
) -> SumNoise:
    b = min(2 * groups * bounds.linf, 2 * bounds.l1) / epsilon
    sensitivity = min(math.sqrt(2 * groups) * bounds.linf, 2 * bounds.l2)
    sigma = _gaussian_sigma(epsilon, delta / 2 if is_open else delta, sensitivity)
    if sigma < math.sqrt(2) * b:
        margin = -sigma * statistics.NormalDist().inv_cdf(_share(delta / 2, 2 * groups))
        return SumNoise("gaussian", sigma, bounds.linf + margin if is_open else None, margin)
    d = _share(delta, 2 * groups)
    margin = -b * math.log(2 * d) if d <= 0.5 else b * math.log(2 - 2 * d)
    return SumNoise("laplace", b, bounds.linf + margin if is_open else None, margin)


def _gaussian_sigma(epsilon: float, delta: float, sensitivity: float) -> float:
    """Returns the least standard deviation that suffices (Balle and Wang, 2018), to 0.1%."""

    def fails(sigma: float) -> bool:
        a, b = sensitivity / (2 * sigma), epsilon * sigma / sensitivity
        # Capping the factor only overstates delta, which is safe.
        factor = math.exp(min(epsilon, _LARGEST_EXPONENT))
        return _normal_cdf(a - b) - factor * _normal_cdf(-a - b) > delta

    low, high = 0.0, sensitivity
    while high < math.inf and fails(high):
        low, high = high, 2 * high
    while high - low > low / 1000 and low < (middle := low / 2 + high / 2) < high:
        low, high = (middle, high) if fails(middle) else (low, middle)
    return high


def _normal_cdf(x: float) -> float:
    return math.erfc(-x / math.sqrt(2)) / 2


def _share(delta: float, count: int) -> float:
    """Returns p such that, of `count` events of probability p, at least one occurs with `delta`."""
    return -math.expm1(math.log1p(-delta) / count)
