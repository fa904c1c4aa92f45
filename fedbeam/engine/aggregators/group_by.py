"""Runs an analytics plan's tables, with their groups partitioned by a hash of the key.

A fold groups its shard's rows, and stores them in blocks by that hash. A pass adds up each
partition in the order of the shards, and releases it. The merge sees only the released rows.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fedbeam.compression import Buffer
from fedbeam.engine.aggregators import Aggregate, Fold, Folded, Pass, RetryShard, Uploads
from fedbeam.engine.aggregators.sums import peak
from fedbeam.engine.queries.contributions import contribute, layout, total
from fedbeam.engine.queries.groups import Groups, number_groups, partition_of, sort_order
from fedbeam.engine.queries.query import Query, Table
from fedbeam.engine.queries.release import count_fixed_groups, fixed_groups, release
from fedbeam.engine.queries.validation import check_values
from fedbeam.errors import DataError, SumOverflowError
from fedbeam.formats import columns, fcv1
from fedbeam.formats.columns import Column
from fedbeam.formats.fcv1 import Content, Report, ReportReader
from fedbeam.formats.update import Update
from fedbeam.privacy.noise import Generator
from fedbeam.privacy.seeds import Seed

# These fix the order of addition and the streams of noise. Changing one breaks older replays.
BATCH_BYTES = 4 << 20
"""A fold groups its uploads whenever it has this much of their columns."""
PARTITION_BYTES = 24 << 20
"""About the most bytes of groups that a fold holds in memory, or that one partition has."""
_BATCH_UPLOADS = 1 << 14
_MAX_BLOCKS, _MAX_PARTITIONS = 256, 1 << 14
_DOMAIN_ROW_BYTES = 32

_OVERFLOWED = "overflowed"

_Segment = tuple[str, list[int]]
"""A file of blocks, and where each starts and the last one stops. A partial lists its segments."""


class GroupByAggregator:
    """Computes a query's tables. With `wraps`, integer sums without noise may wrap."""

    def __init__(self, query: Query, wraps: bool = False) -> None:
        self.query = query
        self.domains = [
            list(map(columns.from_array, table.privacy.domain if table.privacy else ()))
            for table in query.tables
        ]
        self.passes: Sequence[Pass] = [self._pieces]
        self._may_wrap = {
            each.output.name
            for table in (query.tables if wraps else ())
            for each in table.sums
            if each.output.dtype.kind != "f" and not table.privacy
        }

    @contextlib.contextmanager
    def fold(self, seed: Seed, careful: bool) -> Iterator[Fold]:
        yield _GroupFold(self, Generator(seed, "groups"), careful)

    def merge(self, partials: Folded, count: int) -> Aggregate:
        """Returns the outputs as columns, with each table's rows sorted."""
        stored = _join_files(partials.load(piece()) for piece in self._pieces(partials))
        pa.default_memory_pool().release_unused()

        def take(name: str) -> Column:
            dtype, lengths, values = stored.pop(name)
            return columns.join_contents([(lengths, values)], dtype)

        if overflowed := self.filter_overflows(
            name.decode() for name in take(_OVERFLOWED).to_pylist()
        ):
            raise SumOverflowError("A sum overflows.", tuple(overflowed))
        outputs = {}
        for n, table in enumerate(self.query.tables):
            found = [take(name) for name in list(stored) if name.startswith(f"{n}/")]
            order = sort_order(found)
            for spec in reversed(table.outputs):  # One at a time, as a result may be large.
                outputs[spec.name] = found.pop().take(order)
                if table.is_dense:
                    outputs[spec.name] = outputs[spec.name].reshape(spec.known_shape)
        return Aggregate(count, {name: outputs[name] for name in self.query.outputs})

    def peaks(self, update: Update, totals: Collection[str]) -> dict[str, float]:
        return {
            each.source.name: peak(update.tensor(each.source.name))
            * (peak(update.tensor(table.weight.name)) if table.weight else 1)
            for table in self.query.tables
            for each in table.sums
            if each.output.name in totals
        }

    def explain_overflow(self, totals: Collection[str]) -> str:
        names = ", ".join(f"{name} ({self.query.outputs[name].dtype})" for name in sorted(totals))
        return (
            f"The sum {names} overflows, and no upload is to blame. "
            "Use a plan with a wider dtype or lower bounds, or fewer clients in a round."
        )

    def filter_overflows(self, overflowed: Iterable[str]) -> list[str]:
        """Returns the overflowed outputs that are errors, because they may not wrap."""
        return sorted(set(overflowed) - self._may_wrap)

    def _pieces(self, partials: Folded) -> list[Callable[[], str]]:
        segments: list[_Segment] = []
        for partial in partials:
            assert not isinstance(partial, Exception)
            segments += json.loads(bytes(partial))
        size = sum(bounds[-1] for _, bounds in segments)
        size += _DOMAIN_ROW_BYTES * sum(map(count_fixed_groups, self.query.tables))
        count = min(_count_partitions(size), _MAX_PARTITIONS)

        def piece(n: int) -> str:
            blocks = _read_blocks(partials, segments, n, count)
            seed = partials.seed("release")
            return partials.once(f"groups-{n}", lambda: self._reduce(blocks, seed, n, count))

        return [functools.partial(piece, n) for n in range(count)]

    def _reduce(
        self, blocks: Iterable[tuple[Buffer, bool]], seed: Seed, partition: int, count: int
    ) -> bytes:
        """Returns the released rows of one partition."""
        reader, records, overflowed = ReportReader(), [], set()
        found: list[list[Groups]] = [[] for _ in self.query.tables]
        for block, is_shared in blocks:
            report = reader.open(block)
            for n, table in enumerate(self.query.tables):
                rows = _from_report(report, n, table)
                found[n].append(
                    rows.where(partition_of(rows, count) == partition) if is_shared else rows
                )
        for n, (table, domain) in enumerate(zip(self.query.tables, self.domains, strict=True)):
            fixed = fixed_groups(table, domain, partition, count)
            rows, found[n] = Groups.concatenate([*fixed, *found[n]]), []
            numbers, keys, size = number_groups(rows.keys, len(rows))
            generator = Generator(seed, f"{n}: {partition} of {count}")
            with np.errstate(all="ignore"):
                groups, too_large = total(table, keys, numbers, rows.totals, size)
                groups, too_wide = release(table, groups, generator)
            overflowed |= too_large | too_wide
            records += _to_records(groups, n)
        names = columns.from_array(np.array(sorted(overflowed), object))
        return fcv1.join(records + columns.to_record(_OVERFLOWED, names))


class _GroupFold:
    """Gathers the columns of many uploads, since grouping costs far less by the batch."""

    def __init__(self, aggregator: GroupByAggregator, generator: Generator, careful: bool) -> None:
        self._aggregator, self._generator, self._careful = aggregator, generator, careful
        self._query = query = aggregator.query
        self._contents: dict[str, list[Content]] = {name: [] for name in query.inputs}
        self._shapes: list[tuple[str, list[Any]]] = [(t.sources[0].name, []) for t in query.tables]
        self._groups: list[list[Groups]] = [[] for _ in query.tables]
        self._overflowed: set[str] = set()
        self._segments: list[_Segment] = []
        self._waiting_bytes = self._grouped_bytes = 0
        self._added = 0
        """Uploads since the last segment."""

    def read(self, uploads: Uploads) -> Iterable[Any]:
        self._uploads = uploads
        return uploads

    def add(self, update: Update) -> None:
        assert isinstance(update, Report)
        if self._careful:
            check_values(self._query, update.tensor)
        size = self._waiting_bytes
        for name, contents in self._contents.items():
            lengths, values = update.contents[name]
            contents.append((lengths, bytes(values)))  # A view would keep the whole upload.
            size += len(lengths) + len(values)
        for name, shapes in self._shapes:
            shapes.append(update.specs[name].shape)
        self._waiting_bytes, self._added = size, self._added + 1
        if size >= BATCH_BYTES or not self._added % _BATCH_UPLOADS:
            self._group_batch()
            if self._grouped_bytes >= PARTITION_BYTES:
                self._store_segment()

    def finish(self) -> tuple[Buffer, list[str]]:
        self._group_batch()
        if self._added:
            self._store_segment()
        return json.dumps(self._segments).encode(), self._aggregator.filter_overflows(
            self._overflowed
        )

    def _store_segment(self) -> None:
        """Stores the groups so far, in as many blocks as the round is likely to have partitions."""
        likely = self._grouped_bytes * self._uploads.in_round // self._added
        count = min(_count_partitions(likely), _MAX_BLOCKS)
        split = [[_split(parts.pop(0), count) for _ in list(parts)] for parts in self._groups]
        blocks = [
            fcv1.join(
                part
                for n, batches in enumerate(split)
                for part in _to_records(Groups.concatenate([each[b] for each in batches]), n)
            )
            for b in range(count)
        ]
        bounds = list(itertools.accumulate(map(len, blocks), initial=0))
        self._segments.append((self._uploads.keep(b"".join(blocks)), bounds))
        self._grouped_bytes = self._added = 0

    def _group_batch(self) -> None:
        query, domains = self._query, self._aggregator.domains
        if not self._shapes[0][1]:
            return
        joined = {}
        for name, contents in self._contents.items():
            joined[name] = columns.join_contents(contents, query.inputs[name].dtype)
            contents.clear()
        try:
            check_values(query, joined.__getitem__)
        except DataError:
            raise RetryShard from None
        for n, (table, (_, shapes)) in enumerate(zip(query.tables, self._shapes, strict=True)):
            size = table.sources[0].size
            sizes = [shape[0] for shape in shapes] if size is None else [size] * len(shapes)
            groups, overflowed = contribute(table, joined, sizes, domains[n], self._generator)
            self._groups[n].append(groups)
            self._grouped_bytes += sum(map(columns.count_bytes, groups.columns))
            self._overflowed |= overflowed
            shapes.clear()
        self._waiting_bytes = 0


def _count_partitions(size: int) -> int:
    return 1 << (max(size - 1, 0) // PARTITION_BYTES).bit_length()


def _split(groups: Groups, count: int) -> list[Groups]:
    if count == 1:
        return [groups]
    places = partition_of(groups, count)
    ordered = groups.take(np.argsort(places, kind="stable"))
    bounds = itertools.accumulate(np.bincount(places, minlength=count).tolist(), initial=0)
    return [ordered[start:stop] for start, stop in itertools.pairwise(bounds)]


def _read_blocks(
    partials: Folded, segments: Sequence[_Segment], partition: int, count: int
) -> Iterator[tuple[Buffer, bool]]:
    """Yields the blocks with a partition's rows, each with whether it has rows of others too."""
    ranges, shared = [], []
    for name, bounds in segments:
        blocks = len(bounds) - 1
        first = partition * blocks // count
        for block in range(first, first + max(blocks // count, 1)):
            ranges.append((name, bounds[block], bounds[block + 1] - bounds[block]))
            shared.append(blocks < count)
    yield from zip(partials.read(ranges), shared, strict=True)


def _join_files(files: Iterable[bytes]) -> dict[str, tuple[np.dtype, bytearray, bytearray]]:
    """Returns the dtype and content of each column, joined across the files, one at a time."""
    joined: dict[str, tuple[np.dtype, bytearray, bytearray]] = {}
    for report in map(ReportReader().open, files):
        for name, content in report.contents.items():
            start = (report.specs[name].dtype, bytearray(), bytearray())
            for part, more in zip(joined.setdefault(name, start)[1:], content, strict=True):
                part += more
    return joined


def _to_records(groups: Groups, table: int) -> list[Buffer]:
    named = enumerate(groups.columns)
    return [part for n, column in named for part in columns.to_record(f"{table}/{n}", column)]


def _from_report(report: Report, number: int, table: Table) -> Groups:
    keys, totals = layout(table)
    found = [
        columns.join_contents([report.contents[f"{number}/{n}"]], dtype)
        for n, dtype in enumerate(keys + totals)
    ]
    return Groups(found[: len(keys)], found[len(keys) :])
