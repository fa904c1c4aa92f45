"""Rules that resist a dishonest minority: the median, the trimmed mean and Multi-Krum.

Each works through the matrix of deltas a slice at a time, so no worker holds all the updates.
"""

import contextlib
import dataclasses
import fractions
import functools
import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from fedbeam.compression import Buffer
from fedbeam.engine.aggregators import Aggregate, Fold, Folded, Pass, Uploads
from fedbeam.engine.blas import one_blas_thread
from fedbeam.engine.models.model import SentModel
from fedbeam.engine.models.slices import Columns, DeltaMatrix, RowFold
from fedbeam.errors import NotReadyError, RoundError
from fedbeam.privacy.seeds import Seed

MAX_KRUM_CLIENTS = 10_000
"""Its table of distances then takes 800 MB."""

_CACHED_VALUES = 1 << 16
_PRODUCT_ROWS, _PRODUCT_COLUMNS = 512, 1024
_COLUMNS_PER_CLIENT = 32
"""A piece of Krum's work reads this many columns for each client, to pay for storing its table."""
_ROUNDING = 1e-13
"""The error that a distance may have, as a share of the two deltas' squared norms."""

_Pieces = Sequence[Callable[[], str]]


@dataclasses.dataclass
class RobustAggregator:
    """Applies `rule` to the clipped deltas, of which the share `tolerate` may be dishonest."""

    sent: SentModel
    rule: str
    tolerate: float
    clip: float | None
    min_clients: int

    def __post_init__(self) -> None:
        self._last: DeltaMatrix | None = None
        self._lock = threading.Lock()

    @property
    def passes(self) -> list[Pass]:
        for_krum = [self._products] if self.rule == "krum" else []
        return [lambda folded: self._matrix(folded).tiles(), *for_krum, self._slices]

    @contextlib.contextmanager
    def fold(self, seed: Seed, careful: bool) -> Iterator[Fold]:
        yield (_KrumFold if self.rule == "krum" else RowFold)(self.sent, self.clip)

    def merge(self, partials: Folded, count: int) -> Aggregate:
        matrix, vectors = self._matrix(partials), self.sent.model.vectors
        results = [piece() for piece in self._slices(partials)]
        left_out = self._left_out(matrix)
        self.sent.release()
        self._last = None
        whole = [np.empty(vector.size, vector.dtype) for vector in vectors]
        for (vector, start, stop), result in zip(matrix.slices, results, strict=True):
            whole[vector][start:stop] = np.frombuffer(partials.load(result), whole[vector].dtype)
        deltas = {
            n: d for v, each in zip(vectors, whole, strict=True) for n, d in v.split(each).items()
        }
        metrics = matrix.metrics.publish(self.min_clients)
        return Aggregate(count, deltas, metrics=metrics, left_out=left_out)

    def explain_shortage(self, count: int) -> str | None:
        """Returns why the rule cannot work with so few uploads, or `None` if it can."""
        liars = self._liars(count)
        if self.rule != "krum" or count >= (needed := 2 * liars + 3):
            return None
        return f"To tolerate {liars} liars among them, Krum needs 2 x {liars} + 3 = {needed}"

    def _matrix(self, folded: Folded) -> DeltaMatrix:
        """Returns the round's matrix, which a process builds once for all its pieces."""
        if shortage := self.explain_shortage(folded.count):
            raise NotReadyError(
                f"The round has {folded.count} good uploads. {shortage}. "
                "Run it again when more have arrived."
            )
        with self._lock:
            if self._last is None or self._last.folded.id != folded.id:
                self._last = DeltaMatrix(self.sent, folded)
            return self._last

    def _liars(self, count: int) -> int:
        # In floating point, 0.29 times 100 is just under 29.
        return math.floor(fractions.Fraction(str(self.tolerate)) * count)

    def _slices(self, folded: Folded) -> _Pieces:
        matrix = self._matrix(folded)
        reduce: Callable[[np.ndarray], np.ndarray]
        if self.rule == "krum":
            reduce = functools.partial(mean_without, rows=set(self._left_out(matrix)))
        else:
            trimmed = (
                (folded.count - 1) // 2 if self.rule == "median" else self._liars(folded.count)
            )
            reduce = functools.partial(trimmed_mean, trimmed=trimmed)

        def compute(columns: Columns) -> Buffer:
            with np.errstate(all="ignore"):  # The server step refuses what is not finite.
                return reduce(matrix.read(columns)).tobytes()

        return [
            functools.partial(folded.once, f"slice-{number}", functools.partial(compute, columns))
            for number, columns in enumerate(matrix.slices)
        ]

    def _products(self, folded: Folded) -> _Pieces:
        """Returns the pieces whose results add up to the inner product of each pair of deltas."""
        matrix, count = self._matrix(folded), folded.count
        values = sum(vector.size for vector in self.sent.model.vectors)
        pieces = min(len(matrix.slices), math.ceil(values / (_COLUMNS_PER_CLIENT * count)))

        def compute(first: int) -> Buffer:
            products = np.zeros((count, count))
            with one_blas_thread(), np.errstate(all="ignore"):
                for columns in matrix.slices[first::pieces]:
                    add_products(products, matrix.read(columns))
            return products.reshape(-1).view(np.uint8).data

        return [
            functools.partial(folded.once, f"products-{first}", functools.partial(compute, first))
            for first in range(pieces)
        ]

    def _left_out(self, matrix: DeltaMatrix) -> list[int]:
        folded, count = matrix.folded, matrix.folded.count

        def compute() -> Buffer:
            results = [piece() for piece in self._products(folded)]
            products = np.zeros(count * count)
            for result in results:
                products += np.frombuffer(folded.load(result))
            return find_farthest(products.reshape(count, count), self._liars(count)).tobytes()

        if self.rule != "krum" or not self._liars(count):
            return []
        return np.frombuffer(folded.load(folded.once("left-out", compute)), np.int64).tolist()


class _KrumFold(RowFold):
    def read(self, uploads: Uploads) -> Iterator[Any]:
        if uploads.in_round > MAX_KRUM_CLIENTS:
            raise RoundError(
                f"The round has {uploads.in_round:,} uploads, and Krum takes at most "
                f"{MAX_KRUM_CLIENTS:,}. Use the median or the trimmed mean, which have no limit."
            )
        return super().read(uploads)


def trimmed_mean(block: np.ndarray, trimmed: int) -> np.ndarray:
    """Returns each column's mean, without its `trimmed` lowest and `trimmed` highest values."""
    count, width = block.shape
    means, step = np.empty(width, block.dtype), max(_CACHED_VALUES // count, 16)
    near, turned = np.empty((count, step), block.dtype), np.empty((step, count), block.dtype)
    for start in range(0, width, step):
        # NumPy sorts fastest along rows, and transposes fastest within the processor's cache.
        part, lines = near[:, : width - start], turned[: width - start]
        part[...] = block[:, start : start + step]
        lines[...] = part.T
        lines.sort()
        lines[:, trimmed : count - trimmed].sum(axis=1, out=means[start : start + step])
    return means / (count - 2 * trimmed) + 0  # Sorts differ on -0, and adding 0 makes it 0.


def mean_without(block: np.ndarray, rows: Collection[int]) -> np.ndarray:
    total = np.zeros_like(block[0])
    for number, row in enumerate(block):
        if number not in rows:
            total += row
    return total / (len(block) - len(rows))


def add_products(products: np.ndarray, block: np.ndarray) -> None:
    """Adds the inner products of the block's rows, in float64, on and below the diagonal."""
    for start in range(0, block.shape[1], _PRODUCT_COLUMNS):
        part = block[:, start : start + _PRODUCT_COLUMNS].astype(float)
        for top in range(0, len(block), _PRODUCT_ROWS):
            rows = slice(top, top + _PRODUCT_ROWS)
            products[rows, :top] += part[rows] @ part[:top].T
            products[rows, rows] += part[rows] @ part[rows].T


def find_farthest(products: np.ndarray, liars: int) -> np.ndarray:
    """Returns the `liars` rows with the greatest summed squared distance to their nearest others.

    Scores that differ only by rounding are tied, since BLAS rounds differently on each
    processor. Of tied rows, the last are returned.
    """
    count, squares = len(products), products.diagonal()
    scores, errors = np.empty(count), np.empty(count)
    with np.errstate(all="ignore"):
        for row in range(count):
            inner = np.concatenate([products[row, :row], products[row:, row]])
            distances = np.nan_to_num(squares[row] + squares - 2 * inner, nan=np.inf, posinf=np.inf)
            distances[row] = np.inf
            nearest = np.argsort(distances)[: count - liars - 2]
            scores[row] = distances[nearest].sum()
            errors[row] = (_ROUNDING * (squares[row] + squares[nearest])).sum()
        last_kept = np.argsort(scores)[count - liars - 1]
        scores[abs(scores - scores[last_kept]) <= errors[last_kept]] = scores[last_kept]
    return np.sort(np.argsort(scores, kind="stable")[count - liars :]).astype(np.int64)
