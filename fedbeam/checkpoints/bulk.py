"""Reads several large checkpoints side by side, a tile at a time.

Whoever adds the tiles up then works on a few megabytes that stay in the processor's cache, in few
calls that each leave the GIL for long. The price is that a file's checks end only after its bulk
has been handed on.
"""

import contextlib
import functools
import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from fedbeam.checkpoints.alignment import aligned_empty
from fedbeam.checkpoints.reader import Checkpoint, CheckpointReader
from fedbeam.checkpoints.specs import TensorSpec
from fedbeam.checkpoints.table import crc32c
from fedbeam.checkpoints.tiling import BULK_DTYPE, Tile, Tiling
from fedbeam.checkpoints.wire import Buffer
from fedbeam.errors import CheckpointError

_TILE_BYTES = 2 << 20
_SIDE_BY_SIDE = 8
# Hollows take little memory, but as much address space as their files.
_HOLLOWS_BYTES = 1 << 30
_MAX_TILINGS = 32

AddTile = Callable[[int, np.ndarray], None]
"""Takes a position in the bulk and the values from there on, which are valid until it returns."""


class OpenFile(Protocol):
    @property
    def size(self) -> int: ...

    def read_into(self, parts: Sequence[memoryview], offset: int) -> int: ...

    def close(self) -> None: ...


class Hollow(Checkpoint):
    """A checkpoint whose bulk has been handed on, and can no longer be read from it."""

    def __len__(self) -> int:
        return len(self._data)


class TaintedError(Exception):
    """Tiles were handed on from a file that must not count, or that lay elsewhere in it."""


class BulkReader:
    """Learns from each file that is read whole how to read others of its size in tiles."""

    def __init__(self, reader: CheckpointReader, bulk: Sequence[TensorSpec]) -> None:
        self._reader = reader
        self._tiling_of = functools.lru_cache(_MAX_TILINGS)(
            functools.partial(Tiling.of, names=[spec.name for spec in bulk])
        )
        self._count = sum(spec.size or 0 for spec in bulk)
        size = self._count * BULK_DTYPE.itemsize
        self._largest = size + size // _SIDE_BY_SIDE  # So the hollows hold about one file in all.
        self._vector = aligned_empty(
            math.ceil(self._count / math.ceil(size / _TILE_BYTES)), BULK_DTYPE
        )
        side_by_side = min(_SIDE_BY_SIDE, math.ceil(_HOLLOWS_BYTES / self._largest))
        # Of such memory, only the pages that are written to take up room.
        self._hollows = [memoryview(mmap.mmap(-1, self._largest)) for _ in range(side_by_side)]
        self._tilings: dict[int, Tiling] = {}
        self._tiles: dict[tuple[int, int], list[Tile]] = {}

    def wants_open(self, size: int) -> bool:
        return size in self._tilings

    def read(
        self, files: Iterable[Buffer | OpenFile | None], add: AddTile
    ) -> Iterator[Buffer | Hollow | None]:
        """Yields the files in order, an open one as a Hollow once its bulk has gone to `add`.

        A caller who adds each whole file as it comes has added every value in the files' order.
        """
        waiting: list[OpenFile] = []
        try:
            for file in files:
                if file is None or isinstance(file, Buffer):
                    yield from self._read_side_by_side(waiting, add)
                    yield file
                    self._learn(memoryview(file or b""))
                else:
                    waiting.append(file)
                    if len(waiting) == len(self._hollows):
                        yield from self._read_side_by_side(waiting, add)
            yield from self._read_side_by_side(waiting, add)
        finally:
            for file in waiting:
                file.close()

    def _learn(self, data: memoryview) -> None:
        size = len(data)
        if size in self._tilings or size > self._largest or len(self._tilings) == _MAX_TILINGS:
            return
        layout = self._reader.known_layout(data)
        if layout and (tiling := self._tiling_of(layout)):
            self._tilings[size] = tiling

    def _read_side_by_side(self, files: list[OpenFile], add: AddTile) -> list[Hollow]:
        """Closes the files, and empties their list."""
        tiles = [self._tiles_for(file.size, slot) for slot, file in enumerate(files)]
        crcs = [[0] * len(self._tilings[file.size].blocks) for file in files]
        for number, row in enumerate(zip(*tiles, strict=True)):
            position = number * len(self._vector)
            values = self._vector[: self._count - position]
            for file, tile, so_far in zip(files, row, crcs, strict=True):
                if file.read_into(tile.parts, tile.offset) != tile.size:
                    raise TaintedError
                for block, part in tile.checked:
                    so_far[block] = crc32c(part, so_far[block])
                add(position, values)
        opened = list(map(self._open, files, self._hollows, crcs))
        while files:
            files.pop().close()
        return opened

    def _tiles_for(self, size: int, slot: int) -> list[Tile]:
        if (size, slot) not in self._tiles:
            vector = self._vector.view(np.uint8).data
            self._tiles[size, slot] = self._tilings[size].tiles(self._hollows[slot], vector)
        return self._tiles[size, slot]

    def _open(self, file: OpenFile, hollow: memoryview, crcs: list[int]) -> Hollow:
        data = hollow[: file.size]
        with contextlib.suppress(CheckpointError):
            if (layout := self._reader.known_layout(data)) is None:
                # Counts of other lengths can make another layout of the same size.
                whole = np.empty(file.size, np.uint8).data
                self._reader.open(whole[: file.read_into([whole], 0)])
                layout = self._reader.known_layout(data)
            if layout and self._tiling_of(layout) == self._tilings[file.size]:
                return Hollow(data, layout, layout.verify(data, crcs))
        raise TaintedError
