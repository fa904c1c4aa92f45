"""The fast path: NumPy adds a plan's updates straight from their bytes."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedbeam import checkpoints
from fedbeam.checkpoints import Checkpoint, CheckpointReader
from fedbeam.checkpoints.tensors import aligned_empty
from fedbeam.checkpoints.tiles import TILE_DTYPE, StreamedCheckpoint, TileReader
from fedbeam.engine.aggregation import Accumulator, Aggregation
from fedbeam.engine.aggregators import Aggregate, Files, Fold, RetryShard
from fedbeam.errors import CheckpointError, SumOverflowError
from fedbeam.formats.update import Update
from fedbeam.privacy.seeds import Seed

_OPERATIONS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


class SumAggregator:
    """Takes the sums, minima and maxima that a plan asks for."""

    def __init__(self, aggregation: Aggregation) -> None:
        self._aggregation = aggregation

    @contextlib.contextmanager
    def fold(self, seed: Seed, careful: bool) -> Iterator[Fold]:
        in_tiles = self._aggregation.large and not careful
        yield TiledSums(self._aggregation) if in_tiles else Sums(self._aggregation)

    def merge(self, partials: Files, count: int) -> Aggregate:
        sums = Sums(self._aggregation.for_merging)
        reader = CheckpointReader(len(self._aggregation.accumulators))
        with np.errstate(all="ignore"):
            for partial in partials if self._aggregation.accumulators else ():
                assert not isinstance(partial, Exception)
                sums.add(reader.open(partial))
        if overflowed := sums.overflowed():
            raise SumOverflowError("A sum overflows.", tuple(overflowed))
        return Aggregate(count, sums.totals(), partials)

    def peaks(self, update: Update, totals: Collection[str]) -> dict[str, float]:
        return {
            each.source.name: peak(update.tensor(each.source.name))
            * (float(update.tensor(each.weight)) if each.weight else 1)
            for each in self._aggregation.accumulators
            if each.total.name in totals and each.source.name not in self._aggregation.masked
        }

    def explain_overflow(self, totals: Collection[str]) -> str:
        known = [each for each in self._aggregation.accumulators if each.total.name in totals]
        names = sorted(f"{each.source.name} ({each.total.dtype})" for each in known) or totals
        wraps = sum(a.may_wrap and a.total.dtype.kind in "iu" for a in known) == len(totals)
        return (
            f"The sum of {', '.join(list(names)[:5])} overflows, and no upload is to blame. "
            "Use a plan with a wider dtype, or fewer clients in a round"
            + (", or start the run with --wrap-integers." if wraps else ".")
        )


class Sums:
    """Running totals in the plan's dtypes. NumPy's warnings should be off while it adds."""

    def __init__(self, aggregation: Aggregation) -> None:
        sizes = [each.source.size or 0 for each in aggregation.large]
        self._large_total = aligned_empty(sum(sizes), TILE_DTYPE)
        totals = np.split(self._large_total, list(itertools.accumulate(sizes)))
        large = [_TensorGroup([a], out) for a, out in zip(aggregation.large, totals, strict=False)]
        small = [_TensorGroup(group) for group in aggregation.groups]
        self._masked = [group for group in small if group.sources[0] in aggregation.masked]
        self._small = [group for group in small if group not in self._masked]
        self._plain, self._groups = large + self._small, large + small

    def read(self, uploads: Files) -> Iterable[Any]:
        return uploads

    def add(self, update: Update) -> None:
        _add(self._plain, update)

    def add_masked(self, totals: Mapping[str, np.ndarray]) -> None:
        """Adds a cohort's flat total of each masked input, which may not fit its dtype."""
        for group in self._masked:
            group.add(np.concatenate([totals[name] for name in group.sources]), is_wider=True)

    def finish(self) -> tuple[bytes, list[str]]:
        return checkpoints.encode(self.totals()), self.overflowed()

    def totals(self) -> dict[str, np.ndarray]:
        return {
            each.total.name: total.astype(each.total.dtype, copy=False)
            for group in self._groups
            for each, total in group.split(group.total)
        }

    def overflowed(self) -> list[str]:
        """Returns the totals that do not hold their true sum."""
        names = []
        for group in self._groups:
            mask = group.overflow_mask()
            if mask.any():
                names += [each.total.name for each, part in group.split(mask) if part.any()]
        return names


class TiledSums(Sums):
    """Gives the same bits as `Sums`, sooner, by streaming the large tensors of local files."""

    def __init__(self, aggregation: Aggregation) -> None:
        super().__init__(aggregation)
        large = [each.source for each in aggregation.large]
        # A method would make a cycle, which keeps the totals until the garbage collector runs.
        add_tile = functools.partial(_add_tile, self._large_total)
        self._tiles = TileReader(large, CheckpointReader(len(aggregation.inputs)), add_tile)
        self._last_added: Update | None = None

    def read(self, uploads: Files) -> Iterator[Any]:
        try:
            for upload in self._tiles.read(uploads.open(self._tiles.can_stream)):
                yield upload
                if isinstance(upload, StreamedCheckpoint) and upload is not self._last_added:
                    raise RetryShard  # It was rejected after its tiles were added.
        except CheckpointError:
            raise RetryShard from None

    def add(self, update: Update) -> None:
        if isinstance(update, StreamedCheckpoint):
            _add(self._small, update)
            self._last_added = update
            return
        super().add(update)
        if isinstance(update, Checkpoint):
            self._tiles.learn(update.layout)


def _add_tile(totals: np.ndarray, position: int, values: np.ndarray) -> None:
    total = totals[position : position + len(values)]
    np.add(total, values, total)


class _TensorGroup:
    """The totals of accumulators that are treated alike, end to end in one vector."""

    def __init__(self, accumulators: Sequence[Accumulator], out: np.ndarray | None = None) -> None:
        first = accumulators[0]
        self._accumulators = accumulators
        self.sources = tuple(each.source.name for each in accumulators)
        self._weight = first.weight and (first.weight,)
        self._operation = _OPERATIONS[first.kind]
        self._modulus = first.secure.modulus if first.secure else None
        starts = [each.start.reshape(-1) for each in accumulators]
        if out is None:
            out = aligned_empty(sum(map(len, starts)), starts[0].dtype)
        self.total = np.concatenate(starts, out=out)
        self._sums_floats = first.kind == "sum" and self.total.dtype.kind in "fc"
        # An integer sum wraps by a multiple of its range, which even a float sum beside it shows.
        self._float_shadow: np.ndarray | None = None
        if self._modulus:
            self.total = self.total.astype(np.uint64)
        elif first.kind == "sum" and not self._sums_floats and not first.wraps:
            self._float_shadow = self.total.astype(np.float64)

    def read(self, update: Update) -> np.ndarray:
        vector = update.flat(self.sources)
        return vector * vector.dtype.type(update.flat(self._weight)[0]) if self._weight else vector

    def add(self, vector: np.ndarray, is_wider: bool = False) -> None:
        if self._modulus:
            self.total += vector.astype(np.uint64)
            self.total %= np.uint64(self._modulus)
            return
        fitted = vector.astype(self.total.dtype) if is_wider else vector
        self._operation(self.total, fitted, self.total)
        if self._float_shadow is not None:
            np.add(self._float_shadow, vector.astype(np.float64), self._float_shadow)

    def overflow_mask(self) -> np.ndarray:
        if self._float_shadow is not None:
            return abs(self._float_shadow - self.total) > 2.0 ** (8 * self.total.itemsize - 1)
        return ~np.isfinite(self.total) if self._sums_floats else np.zeros(0, bool)

    def split(self, vector: np.ndarray) -> Iterator[tuple[Accumulator, np.ndarray]]:
        start = 0
        for each in self._accumulators:
            yield each, vector[start : start + each.start.size].reshape(each.start.shape)
            start += each.start.size


def peak(values: np.ndarray) -> float:
    """Returns the largest finite magnitude among the values."""
    magnitudes = abs(values.astype(np.result_type(values, float)))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))


def _add(groups: list[_TensorGroup], update: Update) -> None:
    # All are read first, so that an update that cannot be decoded leaves no trace.
    vectors = [group.read(update) for group in groups]
    for group, vector in zip(groups, vectors, strict=True):
        group.add(vector)
