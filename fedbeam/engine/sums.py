"""The fast path's arithmetic: adds tensors straight from an upload's bytes."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from fedbeam.checkpoints import Checkpoint
from fedbeam.checkpoints.tensors import LARGE_BYTES, aligned_empty
from fedbeam.checkpoints.tiles import BULK_DTYPE, Hollow
from fedbeam.engine.aggregation import Term

# Small tensors are joined, up to this size, and added in one call.
_POOL_BYTES = 512 << 10
_OPERATIONS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


class Sums:
    """Accumulators, in the plan's dtypes, that take checkpoints in the order given."""

    def __init__(self, terms: Iterable[Term], wrap_integers: bool) -> None:
        bulk, rest = _split_off_bulk(list(terms))
        self.bulk = [term.source for term in bulk]
        """The tensors that may come as tiles, in the order of their names."""
        sizes = [spec.size or 0 for spec in self.bulk]
        self._bulk_total = aligned_empty(sum(sizes), BULK_DTYPE)
        totals = np.split(self._bulk_total, list(itertools.accumulate(sizes)))
        self._other_pools = [_Pool(group, wrap_integers) for group in _group(rest)]
        self._pools = [
            *(_Pool([term], wrap_integers, out) for term, out in zip(bulk, totals, strict=False)),
            *self._other_pools,
        ]

    def add(self, update: Checkpoint) -> None:
        """Adds all of it or, if it cannot be decoded, nothing. NumPy's warnings should be off."""
        pools = self._other_pools if isinstance(update, Hollow) else self._pools
        vectors = [pool.read(update) for pool in pools]
        for pool, vector in zip(pools, vectors, strict=True):
            pool.add(vector)

    def add_tile(self, position: int, values: np.ndarray) -> None:
        total = self._bulk_total[position : position + len(values)]
        np.add(total, values, total)

    def totals(self) -> dict[str, np.ndarray]:
        return {
            term.total.name: total.astype(term.total.dtype, copy=False)
            for pool in self._pools
            for term, total in pool.split(pool.total)
        }

    def non_finite(self) -> bool:
        return any(pool.sums_floats and not np.isfinite(pool.total).all() for pool in self._pools)

    def overflowed(self) -> list[str]:
        """The totals that do not hold their true sum."""
        names = []
        for pool in self._pools:
            if (wrong := pool.wrong()) is not None and wrong.any():
                names += [term.total.name for term, part in pool.split(wrong) if part.any()]
        return names


class _Pool:
    """Terms that are treated alike, end to end in one vector."""

    def __init__(self, terms: list[Term], wrap_integers: bool, out: np.ndarray | None = None):
        first = terms[0]
        self._terms = terms
        self._sources = tuple(term.source.name for term in terms)
        self._weight = first.weight and (first.weight,)
        self._operation = _OPERATIONS[first.kind]
        self._modulus = first.secure.modulus if first.secure else None
        starts = [_start(term).reshape(-1) for term in terms]
        if out is None:
            out = aligned_empty(sum(map(len, starts)), starts[0].dtype)
        self.total = np.concatenate(starts, out=out)
        self.sums_floats = first.kind == "sum" and self.total.dtype.kind in "fc"
        # An integer sum wraps by a multiple of its range, which even a rough sum beside it shows.
        self._rough: np.ndarray | None = None
        if self._modulus:
            self.total = self.total.astype(np.uint64)
        elif (
            first.kind == "sum" and not self.sums_floats and not (wrap_integers and first.may_wrap)
        ):
            self._rough = self.total.astype(np.float64)

    def read(self, update: Checkpoint) -> np.ndarray:
        vector = update.flat(self._sources)
        return vector * vector.dtype.type(update.flat(self._weight)[0]) if self._weight else vector

    def add(self, vector: np.ndarray) -> None:
        if self._modulus:
            self.total += vector.astype(np.uint64)
            self.total %= np.uint64(self._modulus)
            return
        self._operation(self.total, vector, self.total)
        if self._rough is not None:
            np.add(self._rough, vector.astype(np.float64), self._rough)

    def wrong(self) -> np.ndarray | None:
        if self._rough is not None:
            return abs(self._rough - self.total) > 2.0 ** (8 * self.total.itemsize - 1)
        return ~np.isfinite(self.total) if self.sums_floats else None

    def split(self, vector: np.ndarray) -> Iterator[tuple[Term, np.ndarray]]:
        at = 0
        for term in self._terms:
            shape = term.total.known_shape or ()
            yield term, vector[at : (at := at + math.prod(shape))].reshape(shape)


def _split_off_bulk(terms: list[Term]) -> tuple[list[Term], list[Term]]:
    """The bulk is the large float32 tensors that are summed as they are, and used no other way."""
    uses = collections.Counter(term.source.name for term in terms)
    bulk, rest = list[Term](), list[Term]()
    for term in terms:
        source = term.source
        is_plain = term.kind == "sum" and not term.weight and uses[source.name] == 1
        is_large = source.known_bytes >= LARGE_BYTES
        is_float32 = source.dtype == term.total.dtype == BULK_DTYPE
        (bulk if is_plain and is_large and is_float32 else rest).append(term)
    return sorted(bulk, key=lambda term: term.source.name), rest


def _group(terms: Iterable[Term]) -> Iterator[list[Term]]:
    pools: dict[tuple, list[Term]] = collections.defaultdict(list)
    sizes: collections.Counter[tuple] = collections.Counter()
    for term in terms:
        size = term.source.known_bytes
        if size >= LARGE_BYTES:
            yield [term]
            continue
        key = (
            term.kind,
            term.source.dtype,
            term.total.dtype,
            term.weight,
            term.secure,
            term.may_wrap,
        )
        pools[key].append(term)
        sizes[key] += size
        if sizes[key] >= _POOL_BYTES:
            del sizes[key]
            yield pools.pop(key)
    yield from pools.values()


def _start(term: Term) -> np.ndarray:
    if term.start is not None:
        return term.start
    dtype, value = term.total.dtype, 0.0
    if term.kind != "sum":
        whole = dtype.kind in "iu"
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if whole else (-np.inf, np.inf)
        value = high if term.kind == "min" else low
    return np.broadcast_to(np.array(value, dtype), term.total.known_shape or ())
