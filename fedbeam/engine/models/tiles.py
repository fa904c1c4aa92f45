"""Adds large local uploads a tile at a time, which takes a third less time than reading them whole.

A tile stays in the processor's cache while it is read, checksummed, measured and added. Several
files go side by side, so that the same holds for the sent model and the total. The price is that a
file is known to be good only after it has been added.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fedbeam.checkpoints.table import crc32c
from fedbeam.checkpoints.tensors import aligned_empty, sum_of_squares
from fedbeam.checkpoints.tiles import OpenFile
from fedbeam.compression import Buffer
from fedbeam.engine.aggregators import RetryShard
from fedbeam.engine.models.model import SentModel, subtract
from fedbeam.engine.models.validation import require_weights
from fedbeam.errors import DataError
from fedbeam.formats.safetensors import DTYPES, SafetensorsFile, SafetensorsReader, Span

SMALLEST_BYTES = 1 << 20

_TILE_VALUES = 1 << 18
_SIDE_BY_SIDE = 8
_MAX_HEADER_BYTES = 1 << 20

_Waiting = list[tuple[OpenFile, SafetensorsFile]]


class TileAdder:
    """Adds the delta of each open file to `totals`, times the weight that `weigh` gives it."""

    def __init__(
        self, sent: SentModel, totals: list[np.ndarray], weigh: Callable[[SafetensorsFile], float]
    ) -> None:
        self._sent, self._totals, self._weigh = sent, totals, weigh
        self._reader = SafetensorsReader(len(sent.model.tensors))
        self._fitting: object = None
        self._raw, self._cast = (aligned_empty(8 * _TILE_VALUES, np.dtype("u1")) for _ in range(2))

    def read(self, files: Iterable[Any]) -> Iterator[Any]:
        """Yields the files in order: as a header once it is added, or else whole and not added.

        Raises:
            RetryShard: A file shrank while it was read.
        """
        waiting: _Waiting = []
        try:
            for file in files:
                if isinstance(file, Buffer | DataError):
                    yield from self._add(waiting)
                    yield file
                    continue
                waiting.append((file, header := self._read_header(file)))
                if header is None or header.specs is not waiting[0][1].specs:
                    yield from self._add(waiting, but=1)
                if header is None:
                    whole = _fill(file, np.empty(file.size, np.uint8).data, 0)
                    waiting.pop()[0].close()
                    yield whole
                elif len(waiting) == _SIDE_BY_SIDE:
                    yield from self._add(waiting)
            yield from self._add(waiting)
        finally:
            for file, _ in waiting:
                file.close()

    def _read_header(self, file: OpenFile) -> Any:
        """Returns it if the file has the model's tensors; or else `None`."""
        length = int.from_bytes(_fill(file, memoryview(bytearray(8)), 0), "little")
        if length > min(_MAX_HEADER_BYTES, file.size - 8):
            return None
        start = _fill(file, memoryview(bytearray(8 + length)), 0)
        try:
            header = self._reader.open(start, checksum=True, size=file.size)
            if header.specs is not self._fitting:
                require_weights(header.specs, self._sent.model.learned)
                self._fitting = header.specs
        except DataError:
            return None
        return header

    def _add(self, waiting: _Waiting, but: int = 0) -> Iterator[SafetensorsFile]:
        """Adds the waiting files, but for the last few, and takes them off the list."""
        batch = waiting[: len(waiting) - but]
        weights, squares = [self._weigh(header) for _, header in batch], [0.0] * len(batch)
        for vector, span in self._tiles(batch[0][1]) if batch else ():
            raw = self._raw[: span.size].data
            if vector is not None:
                place = slice(span.start, span.start + span.count)
                sent, total = self._sent.vectors()[vector][place], self._totals[vector][place]
                values = np.frombuffer(raw, DTYPES[span.dtype])
                is_same = values.dtype == sent.dtype
                delta = values if is_same else self._cast.view(sent.dtype)[: span.count]
            for slot, (file, header) in enumerate(batch):
                header.checksum = crc32c(
                    _fill(file, raw, header.header_size + span.offset), header.checksum
                )
                if vector is not None:
                    subtract(values, sent, delta)
                    squares[slot] += sum_of_squares(delta)
                    if weights[slot] != 1:
                        delta *= weights[slot]
                    total += delta
        del waiting[: len(batch)]
        for (file, header), own in zip(batch, squares, strict=True):
            file.close()
            header.squares = own
        return (header for _, header in batch)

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


def _fill(file: OpenFile, memory: memoryview, offset: int) -> memoryview:
    done = 0
    while done < len(memory):  # One call reads at most 2 GB.
        if not (count := file.read_into([memory[done:]], offset + done)):
            raise RetryShard
        done += count
    return memory
