"""Secret noise that replays: the same bits from one seed on every processor and NumPy version.

NumPy's own generators are not cryptographic, and do not promise to keep their streams. Its `log`
varies by processor. So the bytes here come from AES, and the arithmetic uses only the operations
whose results IEEE 754 fixes.
"""

import math

import numpy as np

from fedbeam.privacy.seeds import Seed

_PAIRS = 1 << 13
"""Normal values are made this many pairs at a time. Changing it would change every stream."""
_LN_2 = 0.6931471805599453
_LOG_TERMS = [2 / n for n in range(21, 0, -2)]
_GRID_BITS = 24


class Generator:
    """A stream of random values: AES-256 in counter mode, keyed by a seed and a label.

    Streams of different labels are independent. The same calls, in the same order, give the same
    values. A generator is for one thread.
    """

    def __init__(self, seed: Seed, label: str) -> None:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        key = seed.derive(f"noise {label}").secret
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        self._normals = np.zeros(0)

    def _words(self, count: int) -> np.ndarray:
        """Returns uniform uint64 values, read-only."""
        return np.frombuffer(self._cipher.update(bytes(8 * count)), "<u8")

    def integers(self, bound: int, count: int) -> np.ndarray:
        """Returns exactly uniform int64 values from 0 to `bound` - 1, for a bound up to 2**63."""
        if not 1 <= bound <= 1 << 63:
            raise ValueError(f"The bound is {bound}, and must be from 1 to 2**63.")
        mask, found = np.uint64((1 << (bound - 1).bit_length()) - 1), [np.zeros(0, np.uint64)]
        while missing := count - sum(map(len, found)):
            values = self._words(missing) & mask
            found.append(values[values < np.uint64(bound)])
        return np.concatenate(found).astype(np.int64)

    def normal(self, count: int) -> np.ndarray:
        """Returns standard normal float64 values. Splitting a call in two changes no value."""
        values, filled = np.empty(count), 0
        while filled < count:
            if not len(self._normals):
                self._normals = self._polar_method()
            part, self._normals = np.split(self._normals, [count - filled])
            values[filled : filled + len(part)] = part
            filled += len(part)
        return values

    def add_gaussian(self, values: np.ndarray, stddev: float) -> np.ndarray:
        """Returns the values plus Gaussian noise, in float64.

        The last bits of a floating-point sum can tell its terms apart (Mironov, 2012). So the
        result is rounded to a grid that is far finer than the noise, and far coarser than its gaps.
        """
        step = math.ldexp(1.0, math.frexp(stddev)[1] - _GRID_BITS)
        noisy = self.normal(values.size).reshape(values.shape)
        noisy *= stddev
        noisy += values
        noisy /= step
        np.rint(noisy, out=noisy)
        noisy *= step
        noisy += 0.0  # The sign of a zero would tell which way it was rounded.
        return noisy

    def _polar_method(self) -> np.ndarray:
        """Returns normal values, two for each random point that falls within the unit circle."""
        points = (self._words(2 * _PAIRS).view("<i8") * 2.0**-63).reshape(2, _PAIRS)
        squares = points[0] * points[0] + points[1] * points[1]
        inside = np.flatnonzero((squares > 0) & (squares < 1))
        points, squares = points.take(inside, axis=1), squares.take(inside)
        points *= np.sqrt(-2 * log(squares) / squares)
        return points.reshape(-1)


def log(values: np.ndarray) -> np.ndarray:
    """Returns the natural logarithms of positive float64 values, with the same bits everywhere."""
    # With x = m * 2**e and m near 1, log(m) = 2 * atanh(t), whose series converges quickly.
    _, exponents = np.frexp(values * math.sqrt(0.5))
    near_one = np.ldexp(values, -exponents)
    t = (near_one - 1) / (near_one + 1)
    squared, total = t * t, np.full(t.shape, _LOG_TERMS[0])
    for term in _LOG_TERMS[1:]:
        total *= squared
        total += term
    return total * t + exponents * _LN_2
