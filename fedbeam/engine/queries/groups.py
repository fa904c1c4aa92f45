"""Groups rows by their keys: numbering, adding up, hashing and sorting.

Keys are equal when their bytes are. Values are added in the order of their rows, in 64 bits.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.formats import columns
from fedbeam.formats.columns import Column

_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_WORD_MASKS = np.array([(1 << 8 * n) - 1 for n in range(9)], np.uint64)
_CHUNK_ROWS = 1 << 18


@dataclasses.dataclass(frozen=True)
class Groups:
    """Rows of keys and of the totals that go with them. There is at least one column."""

    keys: Sequence[Column]
    totals: Sequence[np.ndarray]

    @classmethod
    def concatenate(cls, parts: Sequence["Groups"]) -> "Groups":
        keys = zip(*(part.keys for part in parts), strict=True)
        totals = zip(*(part.totals for part in parts), strict=True)
        return cls(list(map(columns.concatenate, keys)), list(map(columns.concatenate, totals)))

    @property
    def columns(self) -> list[Column]:
        return [*self.keys, *self.totals]

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, rows: slice) -> "Groups":
        return Groups([key[rows] for key in self.keys], [total[rows] for total in self.totals])

    def take(self, rows: np.ndarray) -> "Groups":
        return Groups([key.take(rows) for key in self.keys], [t.take(rows) for t in self.totals])

    def where(self, kept: np.ndarray) -> "Groups":
        return self if kept.all() else self.take(np.flatnonzero(kept))


def number_values(column: Column) -> tuple[np.ndarray, Column]:
    """Returns each row's index among the distinct values, and the values as they first appear."""
    encoded = _as_bits(column).dictionary_encode()
    places, distinct = encoded.indices.to_numpy().astype(np.intp), encoded.dictionary
    is_numbers = isinstance(column, np.ndarray)
    return places, distinct.to_numpy().view(column.dtype) if is_numbers else distinct


def number_groups(keys: Sequence[Column], rows: int) -> tuple[np.ndarray, list[Column], int]:
    """Returns each row's group, the groups' keys, and their number. No keys means one group."""
    if not keys:
        return np.zeros(rows, np.intp), [], min(rows, 1)
    groups, distinct = number_values(keys[0])
    if len(keys) == 1:
        return groups, [distinct], len(distinct)
    for key in keys[1:]:
        places, values = number_values(key)
        groups, distinct = number_values(groups * len(values) + places)
    members = np.empty(len(distinct), np.intp)
    members[groups] = np.arange(rows)
    return groups, [key.take(members) for key in keys], len(distinct)


def is_among(column: Column, allowed: Column) -> np.ndarray:
    return columns.to_array(pc.is_in(_as_bits(column), _as_bits(allowed)))


def add_up(groups: np.ndarray, values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each group's total, and the groups whose totals overflowed."""
    if values.dtype.kind == "f":
        totals = np.bincount(groups, values, count).astype(float, copy=False)
        return totals, np.flatnonzero(~np.isfinite(totals))
    totals = np.zeros(count, f"{values.dtype.kind}8")
    np.add.at(totals, groups, values.astype(totals.dtype, copy=False))
    if max(int(values.max(initial=0)), -int(values.min(initial=0))) * len(values) < 1 << 63:
        return totals, np.zeros(0, np.intp)
    # A sum that wrapped is off by a multiple of 2**64, which a rough float sum reveals.
    return totals, np.flatnonzero(abs(np.bincount(groups, values, count) - totals) > 2.0**63)


def partition_of(groups: Groups, count: int) -> np.ndarray:
    """Returns each row's partition, by a hash of its keys that is the same in every process.

    `count` is a power of two. Doubling it splits partition n into 2n and 2n + 1.
    """
    hashes = np.zeros(len(groups), np.uint64)
    for key in groups.keys:
        if isinstance(key, np.ndarray):
            hashes = _mix(hashes, key.view(f"u{key.itemsize}"))
            continue
        for start in range(0, len(key), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            hashes[rows] = _mix(hashes[rows], _hash_strings(key[rows]))
    return ((hashes >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)).astype(np.uint16)


def sort_order(table: Sequence[Column]) -> np.ndarray:
    """Returns the rows in order: strings by their bytes, -0.0 before 0.0, and NaN last."""
    leading = _ranks(table[0]) if isinstance(table[0], np.ndarray) else _leading_words(table[0])
    order = np.argsort(leading)
    leading.sort()
    repeats = np.append(False, leading[1:] == leading[:-1])
    del leading
    if not repeats.any():
        return order
    # One number tells most rows apart. Runs of ties are compared in full, a few at a time.
    tied = np.flatnonzero(repeats | np.roll(repeats, -1))
    starts = np.flatnonzero(~repeats[tied])
    for places in np.split(tied, starts[1:][np.diff(starts // _CHUNK_ROWS) > 0]):
        rows = order[places]
        taken = (each.take(rows) for each in table)
        ranked = [_ranks(each) if isinstance(each, np.ndarray) else each for each in taken]
        names = [str(n) for n in range(len(ranked))]
        by = [(name, "ascending") for name in names]
        order[places] = rows[pc.sort_indices(pa.table(ranked, names), by).to_numpy()]
    return order


def _as_bits(column: Column) -> pa.Array:
    is_numbers = isinstance(column, np.ndarray)
    return pa.array(column.view(f"u{column.itemsize}")) if is_numbers else column


def _ranks(numbers: np.ndarray) -> np.ndarray:
    """Returns a new array of integers that sort in the order of `sort_order`."""
    if numbers.dtype.kind != "f":
        return numbers.copy()
    bits = numbers.view(f"u{numbers.itemsize}")
    sign = bits.dtype.type(1 << 8 * numbers.itemsize - 1)
    # Moved down so that -inf comes first, the NaNs with a sign wrap around to the end.
    lowest = ~np.array(-np.inf, numbers.dtype).view(bits.dtype)
    return np.where(bits & sign, ~bits, bits | sign) - lowest


def _words(strings: Column) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the eight bytes at every position as one number, and each string's start and size."""
    bounds, values = columns.string_parts(strings)
    padded = b"".join([values[bounds[0] : bounds[-1]], bytes(8)])
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    return words, bounds[:-1] - bounds[0], np.diff(bounds)


def _hash_strings(strings: Column) -> np.ndarray:
    words, at, left = _words(strings)
    hashes, rows = left.astype(np.uint64), np.arange(len(strings))
    while len(rows):
        hashes[rows] = _mix(hashes[rows], words[at] & _WORD_MASKS[np.minimum(left, 8)])
        longer = np.flatnonzero(left > 8)
        rows, at, left = rows[longer], at[longer] + 8, left[longer] - 8
    return hashes


def _mix(hashes: np.ndarray, words: np.ndarray) -> np.ndarray:
    mixed = (hashes ^ words) * _HASH_FACTOR
    return (mixed ^ mixed >> np.uint64(29)) * _HASH_FACTOR


def _leading_words(strings: Column) -> np.ndarray:
    """Returns each string's first eight bytes after those that all share, as a number."""
    ends = pc.min_max(strings).as_py()
    low, high = ends["min"] or b"", ends["max"] or b""
    shared = next((n for n, byte in enumerate(low) if byte != high[n]), len(low))
    leading = np.empty(len(strings), np.uint64)
    for start in range(0, len(strings), _CHUNK_ROWS):
        words, at, sizes = _words(strings[start : start + _CHUNK_ROWS])
        found = words[at + shared] & _WORD_MASKS[np.minimum(sizes - shared, 8)]
        leading[start : start + _CHUNK_ROWS] = found.byteswap()
    return leading
