"""Exact samplers of integer noise (Canonne, Kamath and Steinke, 2020), and their use on sums.

Noise drawn in floating point has gaps that depend on what it is added to, and so can give that
away. Here a sum lies on a grid, and its noise is a whole number of steps, drawn from random
integers with no rounding at all.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from fedbeam.privacy.calibration import Bounds, SumNoise
from fedbeam.privacy.noise import Generator

MAX_STEPS = 1 << 50
"""The largest scale that the samplers take."""
_GRID_BITS = 30

_Fraction = tuple[np.ndarray, int]
"""A numerator for each sample, and their common denominator. Each fraction is at most 1."""


@dataclasses.dataclass(frozen=True)
class GridNoise:
    """A sum's noise, in steps of about a billionth of its scale."""

    noise: SumNoise
    step: float
    """A power of two. Each client's contribution must be a multiple of it."""

    @classmethod
    def of(cls, noise: SumNoise, bounds: Bounds, whole: bool) -> "GridNoise":
        """Returns the grid for a sum of whole numbers, or of floats."""
        # Floats on this grid add up exactly, over 2**23 clients.
        size = max(noise.scale, 1 if whole else bounds.largest)
        step = math.ldexp(1.0, math.frexp(size)[1] - _GRID_BITS)
        return cls(noise, min(step, 1.0) if whole else step)

    def add(self, generator: Generator, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns 64-bit sums with their noise, and whether each reaches the threshold.

        Integer sums are compared before they are rounded, and saturate instead of wrapping.
        """
        steps = math.ceil(self.noise.scale / self.step)
        sample = laplace if self.noise.mechanism == "laplace" else gaussian
        drawn = sample(generator, steps, len(sums))
        if sums.dtype.kind == "f":
            noisy = exact = sums + drawn * self.step + 0.0
        else:
            # The whole part and the fraction depend only on the noisy sum, so neither leaks more.
            whole, fraction = np.divmod(drawn, round(1 / self.step))
            fraction = fraction * self.step
            exact = _add_within_range(sums, whole) + fraction
            noisy = _add_within_range(sums, whole + (fraction >= 0.5))
        if self.noise.threshold is None:
            return noisy, np.ones(len(sums), bool)
        # The scale was rounded up, and a discrete tail starts up to one step later.
        extra = abs(self.noise.margin) * (steps * self.step / self.noise.scale - 1) + self.step
        return noisy, exact > self.noise.threshold + extra


def laplace(generator: Generator, scale: int, count: int) -> np.ndarray:
    """Returns integers, each with a probability in proportion to exp(-|x| / scale)."""

    def propose(count: int) -> np.ndarray:
        low = generator.integers(scale, count)
        low = low[_exp_coins(generator, count, (low, scale))]
        size = low + scale * _geometric(generator, len(low))
        negative = generator.integers(2, len(low)) == 1
        return np.where(negative, -size, size)[~negative | (size > 0)]

    return _collect(propose, count)


def gaussian(generator: Generator, sigma: int, count: int) -> np.ndarray:
    """Returns integers, each with a probability in proportion to exp(-x**2 / (2 * sigma**2))."""

    def propose(count: int) -> np.ndarray:
        values = laplace(generator, sigma, count)
        # One is kept with the probability exp(-(q + r / sigma)**2 / 2). Its square is multiplied
        # out, so that nothing overflows.
        q, r = np.divmod(abs(abs(values) - sigma), sigma)
        carried, rest = np.divmod(q * r, sigma)
        kept = _geometric(generator, count) >= q * q // 2 + carried
        kept &= _exp_coins(generator, count, (q % 2, 2))
        kept &= _exp_coins(generator, count, (rest, sigma))
        kept &= _exp_coins(generator, count, (r, sigma), (r, 2 * sigma))
        return values[kept]

    return _collect(propose, count)


def coins(generator: Generator, probabilities: np.ndarray) -> np.ndarray:
    """Returns True with each probability, rounded down to a multiple of 2**-62."""
    limits = (probabilities * 2.0**62).astype(np.int64)
    return generator.integers(1 << 62, len(limits)) < limits


def _collect(propose: Callable[[int], np.ndarray], count: int) -> np.ndarray:
    found = [np.zeros(0, np.int64)]
    while (missing := count - sum(map(len, found))) > 0:
        found.append(propose(min(2 * missing + 8, 1 << 16)))
    return np.concatenate(found)[:count]


def _exp_coins(generator: Generator, count: int, *factors: _Fraction) -> np.ndarray:
    """Returns True with the probability exp(-x), where x is the product of the factors."""
    heads, active, turn = np.ones(count, bool), np.arange(count), 1
    while len(active):
        # Toss coins of probability x, x/2, x/3, ... The first to fail is an odd one with exp(-x).
        if turn > 1:
            active = active[generator.integers(turn, len(active)) == 0]
        for numerators, denominator in factors:
            active = active[generator.integers(denominator, len(active)) < numerators[active]]
        heads[active] = turn % 2 == 0
        turn += 1
    return heads


def _geometric(generator: Generator, count: int) -> np.ndarray:
    """Returns integers, each of which is at least n with the probability exp(-n)."""
    values, active = np.zeros(count, np.int64), np.arange(count)
    while len(active):
        active = active[_exp_coins(generator, len(active))]
        values[active] += 1
    return values


def _add_within_range(sums: np.ndarray, noise: np.ndarray) -> np.ndarray:
    total, limits = sums + noise.astype(sums.dtype), np.iinfo(sums.dtype)
    total[(noise > 0) & (total < sums)] = limits.max
    total[(noise < 0) & (total > sums)] = limits.min
    return total
