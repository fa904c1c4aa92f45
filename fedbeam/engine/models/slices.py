"""A round's deltas as a matrix, with a row for each client, read a slice of columns at a time.

The fold checks each upload whole, and notes where its values lie and their checksums. A slice is
then read as byte ranges of the uploads. When those ranges would be small, the matrix is first
transposed through storage, as tiles: each holds some rows of many slices, one slice after another.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedbeam.checkpoints.table import crc32c
from fedbeam.compression import Buffer
from fedbeam.engine.aggregators import Folded, Uploads, UploadsChanged
from fedbeam.engine.models.metrics import MetricSums
from fedbeam.engine.models.model import Model, SentModel, subtract
from fedbeam.formats import safetensors
from fedbeam.formats.safetensors import DTYPES, SafetensorsFile, Span, spans_within
from fedbeam.runs import records

SLICE_BYTES = 64 << 20
"""The most that a slice or a tile takes in memory."""

_MAX_SPANS = 16
_CHECKSUM = np.dtype("<u4")


class Columns(NamedTuple):
    """The values from `start` to `stop` of one of the model's vectors."""

    vector: int
    start: int
    stop: int

    def cut(self, width: int) -> list["Columns"]:
        starts = range(self.start, self.stop, width)
        return [Columns(self.vector, start, min(start + width, self.stop)) for start in starts]


@dataclasses.dataclass(frozen=True)
class Grid:
    """How the matrix is cut. It changes no result."""

    width: int
    """The columns in a slice."""
    read_width: int
    """The columns that are read from an upload at once: one slice, or the slices of a tile."""
    tile_rows: int
    """0 if the slices are read straight from the uploads."""

    @classmethod
    def of(cls, model: Model, rows: int, least_read: int) -> "Grid":
        itemsize = max(vector.dtype.itemsize for vector in model.vectors)
        values, longest = SLICE_BYTES // itemsize, max(vector.size for vector in model.vectors)
        width = max(values // rows, 1)
        if width * itemsize >= least_read or width >= longest:
            return cls(width, width, 0)
        # With square tiles, the reads before and after the transposition are equally large.
        read_width = width * min(math.isqrt(rows), math.ceil(longest / width))
        return cls(width, read_width, max(values // read_width, 1))

    def reads(self, model: Model) -> list[Columns]:
        whole = (Columns(number, 0, vector.size) for number, vector in enumerate(model.vectors))
        return [columns for vector in whole for columns in vector.cut(self.read_width)]


class _Row(NamedTuple):
    spans: list[list[Span]]
    """Where each vector lies in the file."""
    scale: float
    copy: str | None
    """The file to read in place of an upload that cannot be read by ranges."""


@dataclasses.dataclass(frozen=True)
class _Shard:
    """What a shard's partial holds."""

    grid: Grid
    rows: list[_Row]
    checksums: str
    """The file that holds each row's checksum, for each of the grid's reads in turn."""
    metrics: dict[str, list[float]]


class RowFold:
    """The fold of a robust rule. It records where each upload's values lie, and adds nothing."""

    def __init__(self, sent: SentModel, clip: float | None) -> None:
        self._sent, self._clip, self._metrics = sent, clip, MetricSums()
        self._rows: list[_Row] = []
        self._checksums: list[np.ndarray] = []

    def read(self, uploads: Uploads) -> Iterator[Any]:
        self._keep = uploads.keep
        self._grid = Grid.of(self._sent.model, uploads.in_round, uploads.least_read)
        self._reads = self._grid.reads(self._sent.model)
        for size, upload in zip(uploads.files.values(), uploads, strict=True):
            # A gzipped upload cannot be read by ranges, even if the bucket decompresses it.
            is_plain = isinstance(upload, Buffer) and safetensors.is_safetensors(upload)
            self._has_ranges = is_plain and size in (None, len(upload))  # type: ignore[arg-type]
            yield upload

    def add(self, update: Any) -> None:
        model, file, copy = self._sent.model, update.file, None
        spans = [file.spans(vector.names) for vector in model.vectors]
        if not self._has_ranges or sum(map(len, spans)) > _MAX_SPANS:
            content = safetensors.encode({v.dtype.name: v.read(file) for v in model.vectors})
            copy, file = self._keep(content), safetensors.decode(content)
            spans = [file.spans((vector.dtype.name,)) for vector in model.vectors]
        checksums = [_checksum(file, spans[columns.vector], columns) for columns in self._reads]
        self._checksums.append(np.array(checksums, _CHECKSUM))
        start = file.header_size
        placed = [[span._replace(offset=start + span.offset) for span in each] for each in spans]
        self._rows.append(_Row(placed, update.clip_scale(self._clip), copy))
        self._metrics.add(update.report, 1)

    def finish(self) -> tuple[Buffer, list[str]]:
        checksums = self._keep(np.stack(self._checksums, axis=1).tobytes())
        return records.dump(_Shard(self._grid, self._rows, checksums, self._metrics.sums)), []


class DeltaMatrix:
    """The clipped deltas of a round's accepted uploads, in their order. Threads may share one."""

    def __init__(self, sent: SentModel, folded: Folded) -> None:
        self.folded, self._sent, self.metrics = folded, sent, MetricSums()
        self._rows: list[_Row] = []
        self._checksum_files: list[tuple[str, int]] = []
        for partial in folded:
            assert isinstance(partial, Buffer)
            shard = records.load(bytes(partial), _Shard, "A partial")
            self._rows += shard.rows
            self._checksum_files.append((shard.checksums, len(shard.rows)))
            self.metrics.merge(shard.metrics)
        self._grid, self._reads = shard.grid, shard.grid.reads(sent.model)
        self.slices = [each for columns in self._reads for each in columns.cut(self._grid.width)]
        self._read_of = {(each.vector, each.start): at for at, each in enumerate(self._reads)}
        rows = range(len(self._rows))
        height = self._grid.tile_rows
        self._bands = [rows[at : at + height] for at in rows[::height]] if height else []

    def tiles(self) -> Sequence[Callable[[], str]]:
        """Returns the work of the transposition, if there is one."""
        pairs = itertools.product(range(len(self._reads)), self._bands)
        return [functools.partial(self._tile, *pair) for pair in pairs]

    def read(self, columns: Columns) -> np.ndarray:
        """Returns one of the slices.

        Raises:
            UploadsChanged: Some uploads no longer hold what the fold checked.
        """
        skipped = columns.start % self._grid.read_width
        read = self._read_of[columns.vector, columns.start - skipped]
        if not self._bands:
            return self._read_uploads(read, range(len(self._rows)))
        block = self._allocate(len(self._rows), columns)
        before, size = skipped * block.itemsize, block[0].nbytes
        ranges = [(self._tile(read, b), len(b) * before, len(b) * size) for b in self._bands]
        for band, data in zip(self._bands, self.folded.read(ranges), strict=True):
            block[band.start : band.stop] = np.frombuffer(data, block.dtype).reshape(len(band), -1)
        return block

    def _tile(self, read: int, band: range) -> str:
        def compute() -> Buffer:
            block, width = self._read_uploads(read, band), self._grid.width
            tile = np.empty(block.size, block.dtype)
            for at in range(0, block.shape[1], width):
                part = block[:, at : at + width]
                tile[at * len(band) :][: part.size].reshape(part.shape)[...] = part
            return tile.view(np.uint8).data

        return self.folded.once(f"tile-{read}-{band.start}", compute)

    def _read_uploads(self, read: int, band: range) -> np.ndarray:
        columns = self._reads[read]
        block, checksums = self._allocate(len(band), columns), [0] * len(band)
        sent, rows = self._sent.vectors()[columns.vector], self._rows[band.start : band.stop]
        spans = [
            (at, span)
            for at, row in enumerate(rows)
            for span in spans_within(row.spans[columns.vector], columns.start, columns.stop)
        ]
        ranges = [(rows[at].copy or band[at], span.offset, span.size) for at, span in spans]
        with np.errstate(all="ignore"):
            for (at, span), data in zip(spans, self.folded.read(ranges), strict=True):
                checksums[at] = crc32c(data, checksums[at])
                if len(data) == span.size:
                    out = block[at, span.start - columns.start :][: span.count]
                    subtract(
                        np.frombuffer(data, DTYPES[span.dtype]),
                        sent[span.start :][: span.count],
                        out,
                    )
                    if rows[at].scale != 1:
                        out *= rows[at].scale
        changed = np.flatnonzero(self._read_checksums(read, band) != checksums)
        if len(changed):
            raise UploadsChanged([band[at] for at in changed])
        return block

    def _read_checksums(self, read: int, band: range) -> np.ndarray:
        ranges, first, size = [], 0, _CHECKSUM.itemsize
        for file, rows in self._checksum_files:
            if wanted := range(max(band.start - first, 0), min(band.stop - first, rows)):
                ranges.append((file, (read * rows + wanted.start) * size, len(wanted) * size))
            first += rows
        return np.frombuffer(b"".join(map(bytes, self.folded.read(ranges))), _CHECKSUM)

    def _allocate(self, rows: int, columns: Columns) -> np.ndarray:
        dtype = self._sent.model.vectors[columns.vector].dtype
        return np.empty((rows, columns.stop - columns.start), dtype)


def _checksum(file: SafetensorsFile, spans: list[Span], columns: Columns) -> int:
    checksum = 0
    for span in spans_within(spans, columns.start, columns.stop):
        checksum = crc32c(file.values[span.offset : span.offset + span.size], checksum)
    return checksum
