"""Cuts a checkpoint file into tiles.

A file's bulk is the values of its large float32 tensors, end to end. A tile is the stretch of the
file that holds the next few megabytes of the bulk. One system call reads it: the values into one
aligned vector, and the bytes between them into a hollow copy of the file.
"""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import mmap
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from fedbeam.checkpoints.reader import Checkpoint, CheckpointReader, Layout
from fedbeam.checkpoints.table import crc32c
from fedbeam.checkpoints.tensors import TensorSpec, aligned_empty
from fedbeam.compression import Buffer
from fedbeam.errors import DataError

BULK_DTYPE = np.dtype("<f4")


@dataclasses.dataclass
class Tile:
    offset: int
    """In the file."""
    size: int = 0
    parts: list[memoryview] = dataclasses.field(default_factory=list)
    """Filled in order, they hold that stretch of the file."""
    checked: list[tuple[int, memoryview]] = dataclasses.field(default_factory=list)
    """What the blocks' CRCs cover of them, in order, each with its block's number."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Where the bulk and the blocks lie in a file, each as a start and a stop."""

    size: int
    bulk: tuple[tuple[int, int], ...]
    blocks: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, layout: Layout, names: Sequence[str]) -> "Tiling | None":
        """`None` unless the file holds each of these tensors in one piece, and in this order."""
        spans = [piece.span for name in names for piece in layout.tensors[name].pieces]
        bulk = tuple((span.start, span.stop) for span in spans)
        if len(bulk) != len(names) or list(bulk) != sorted(bulk):
            return None
        return cls(layout.size, bulk, tuple((span.start, span.stop) for span in layout.checked))

    def tiles(self, hollow: memoryview, vector: memoryview) -> list[Tile]:
        """Each tile but the last fills `vector`."""
        tiles, filled = [Tile(0)], 0
        for start, stop, is_bulk in self._stretches():
            while start < stop:
                if is_bulk and filled == len(vector):
                    tiles.append(Tile(start))
                    filled = 0
                part = vector[filled : filled + stop - start] if is_bulk else hollow[start:stop]
                tiles[-1].size += len(part)
                tiles[-1].parts.append(part)
                tiles[-1].checked += self._checked(start, part)
                filled += len(part) * is_bulk
                start += len(part)
        return tiles

    def _stretches(self) -> Iterator[tuple[int, int, bool]]:
        """The whole file, as stretches outside the bulk and within it in turn."""
        ends = [0, *itertools.chain.from_iterable(self.bulk), self.size]
        for number, (start, stop) in enumerate(itertools.pairwise(ends)):
            yield start, stop, number % 2 == 1

    def _checked(self, offset: int, part: memoryview) -> Iterator[tuple[int, memoryview]]:
        first = bisect.bisect(self.blocks, offset, key=operator.itemgetter(1))
        last = bisect.bisect_left(self.blocks, offset + len(part), key=operator.itemgetter(0))
        for number, (start, stop) in enumerate(self.blocks[first:last], first):
            yield number, part[max(start - offset, 0) : stop - offset]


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
        with contextlib.suppress(DataError):
            if (layout := self._reader.known_layout(data)) is None:
                # Counts of other lengths can make another layout of the same size.
                whole = np.empty(file.size, np.uint8).data
                self._reader.open(whole[: file.read_into([whole], 0)])
                layout = self._reader.known_layout(data)
            if layout and self._tiling_of(layout) == self._tilings[file.size]:
                return Hollow(data, layout, layout.verify(data, crcs))
        raise TaintedError
