"""Adds large local uploads a tile at a time, which takes a third less time than reading them whole.

A tile stays in the processor's cache while it is read, checksummed, measured and added. Several
files go side by side, so that the same holds for the sent model and the total. The price is that a
file is known to be good only after it has been added.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fedbeam.checkpoints.table import crc32c
from fedbeam.checkpoints.tensors import aligned_empty, sum_of_squares
from fedbeam.checkpoints.tiles import SIDE_BY_SIDE, OpenFile, in_batches
from fedbeam.engine.aggregators import RetryShard
from fedbeam.engine.models.model import SentModel, subtract
from fedbeam.engine.models.update import ModelUpdate
from fedbeam.engine.models.validation import require_weights
from fedbeam.errors import DataError
from fedbeam.formats.safetensors import DTYPES, SafetensorsFile, SafetensorsReader, Span

SMALLEST_BYTES = 1 << 20

_TILE_VALUES = 1 << 18
_MAX_HEADER_BYTES = 1 << 20


class StreamedUpdate(ModelUpdate):
    """An update whose values went by as tiles. Its file is only the header."""

    tile_squares = 0.0

    def squares(self) -> float:
        return self.tile_squares


class TileAdder:
    """Adds the delta of each open file to `totals`, times the weight that `weigh` gives it."""

    def __init__(
        self, sent: SentModel, totals: list[np.ndarray], weigh: Callable[[ModelUpdate], float]
    ) -> None:
        self._sent, self._totals, self._weigh = sent, totals, weigh
        self._reader = SafetensorsReader(len(sent.model.tensors))
        self._fitting: object = None
        self._raw, self._cast = (aligned_empty(8 * _TILE_VALUES, np.dtype("u1")) for _ in range(2))

    def read(self, files: Iterable[Any]) -> Iterator[Any]:
        """Yields the files in order: as a StreamedUpdate once added, or else whole and not added.

        Raises:
            RetryShard: A file shrank while it was read.
        """
        for batch in in_batches(files, SIDE_BY_SIDE):
            if not isinstance(batch, list):
                yield batch
                continue
            opened = [(file, self._read_header(file)) for file in batch]
            for layout, alike in itertools.groupby(opened, lambda e: e[1] and id(e[1].specs)):
                if layout:
                    yield from self._add(list(alike))
                else:
                    yield from (_read(f, np.empty(f.size, np.uint8).data, 0) for f, _ in alike)

    def _read_header(self, file: OpenFile) -> Any:
        """Returns the update if the file has the model's tensors; or else `None`."""
        length = int.from_bytes(_read(file, memoryview(bytearray(8)), 0), "little")
        if length > min(_MAX_HEADER_BYTES, file.size - 8):
            return None
        start = _read(file, memoryview(bytearray(8 + length)), 0)
        try:
            header = self._reader.open(start, checksum=True, size=file.size)
            if header.specs is not self._fitting:
                require_weights(header.specs, self._sent.model.learned)
                self._fitting = header.specs
        except DataError:
            return None
        return StreamedUpdate(header, self._sent)

    def _add(self, batch: list[tuple[OpenFile, StreamedUpdate]]) -> list[StreamedUpdate]:
        """Adds files of one layout."""
        updates = [update for _, update in batch]
        weights = list(map(self._weigh, updates))
        for vector, span in self._tiles(updates[0].file):
            raw = self._raw[: span.size].data
            if vector is not None:
                place = slice(span.start, span.start + span.count)
                sent, total = self._sent.vectors()[vector][place], self._totals[vector][place]
                values = np.frombuffer(raw, DTYPES[span.dtype])
                is_same = values.dtype == sent.dtype
                delta = values if is_same else self._cast.view(sent.dtype)[: span.count]
            for (file, update), weight in zip(batch, weights, strict=True):
                _read(file, raw, update.file.header_size + span.offset)
                update.checksum = crc32c(raw, update.checksum)
                if vector is not None:
                    subtract(values, sent, delta)
                    update.tile_squares += sum_of_squares(delta)
                    if weight != 1:
                        delta *= weight
                    total += delta
        return updates

    def _tiles(self, header: SafetensorsFile) -> Iterator[tuple[int | None, Span]]:
        """Yields all the file's values in order, each part with its vector if it is in one."""
        vectors, done = enumerate(self._sent.model.vectors), 0
        spans = [(span.offset, n, span) for n, each in vectors for span in header.spans(each.names)]
        for offset, vector, span in [*sorted(spans), (len(header) - header.header_size, 0, None)]:
            yield from ((None, tile) for tile in _cut(Span(0, offset - done, done, "U8")))
            if span:
                yield from ((vector, tile) for tile in _cut(span))
                done = offset + span.size


def _cut(span: Span) -> Iterator[Span]:
    for skipped in range(0, span.count, _TILE_VALUES):
        offset = span.offset + skipped * DTYPES[span.dtype].itemsize
        yield Span(
            span.start + skipped, min(_TILE_VALUES, span.count - skipped), offset, span.dtype
        )


def _read(file: OpenFile, memory: memoryview, offset: int) -> memoryview:
    if file.read_into([memory], offset) != len(memory):
        raise RetryShard
    return memory
