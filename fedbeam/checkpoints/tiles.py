"""Reads large local checkpoints side by side, a tile at a time.

A tile is the next few megabytes of a file's large float32 tensors, end to end. One system call
reads its values into a vector that stays in the processor's cache, and the bytes between them into
a sparse copy of the file. The price is that a file's CRCs are known only after its last tile.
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
from typing import Any, Protocol

import numpy as np

from fedbeam.checkpoints.reader import Checkpoint, CheckpointReader, Layout
from fedbeam.checkpoints.table import crc32c
from fedbeam.checkpoints.tensors import TensorSpec, aligned_empty, sum_of_squares
from fedbeam.compression import Buffer
from fedbeam.errors import CheckpointError, DataError

TILE_DTYPE = np.dtype("<f4")
SIDE_BY_SIDE = 8

_TILE_BYTES = 2 << 20
# Sparse copies take little memory, but as much address space as their files.
_SPARSE_BYTES = 1 << 30
_MAX_TILINGS = 32


class OpenFile(Protocol):
    """A local file that is open and not yet read."""

    @property
    def size(self) -> int: ...

    def read_into(self, parts: Sequence[memoryview], offset: int) -> int:
        """Fills the parts in order, from `offset` on. Returns how many bytes that took."""

    def close(self) -> None: ...


def in_batches(files: Iterable[Any], most: int) -> Iterator[list[OpenFile] | Buffer | DataError]:
    """Yields the files in order: open ones in lists, to be closed afterwards, and others alone."""
    batch: list[OpenFile] = []
    with contextlib.ExitStack() as closing:
        for file in files:
            if is_open := not isinstance(file, Buffer | DataError):
                batch.append(file)
                closing.callback(file.close)
            if batch and (len(batch) == most or not is_open):
                yield batch
                closing.close()
                batch = []
            if not is_open:
                yield file
        if batch:
            yield batch


class StreamedCheckpoint(Checkpoint):
    """A checkpoint whose large tensors went by as tiles, and can no longer be read from it."""

    streamed: frozenset[str]
    squares: float
    """The sum of the squares of those tensors' values."""

    def __len__(self) -> int:
        return self.layout.size

    def tensor(self, name: str) -> np.ndarray:
        assert name not in self.streamed
        return super().tensor(name)

    def flat(self, names: tuple[str, ...]) -> np.ndarray:
        assert self.streamed.isdisjoint(names)
        return super().flat(names)


class TileReader:
    """Streams the given tensors of files whose size it has learnt from a whole file.

    `add_tile` gets a position in those tensors, and the values from there on.
    """

    def __init__(
        self,
        large: Sequence[TensorSpec],
        reader: CheckpointReader,
        add_tile: Callable[[int, np.ndarray], None],
    ) -> None:
        self._reader, self._add_tile = reader, add_tile
        self._names = frozenset(spec.name for spec in large)
        self._tiling_of = functools.lru_cache(_MAX_TILINGS)(
            functools.partial(_Tiling.of, names=[spec.name for spec in large])
        )
        self._count = sum(spec.size or 0 for spec in large)
        size = self._count * TILE_DTYPE.itemsize
        self._largest = size + size // SIDE_BY_SIDE  # So the copies hold about one file in all.
        tile_values = math.ceil(self._count / math.ceil(size / _TILE_BYTES))
        self._vector = aligned_empty(tile_values, TILE_DTYPE)
        side_by_side = min(SIDE_BY_SIDE, math.ceil(_SPARSE_BYTES / self._largest))
        # Of such memory, only the pages that are written to take up room.
        self._copies = [memoryview(mmap.mmap(-1, self._largest)) for _ in range(side_by_side)]
        self._tilings: dict[int, _Tiling] = {}
        self._tiles: dict[tuple[int, int], list[_Tile]] = {}

    def can_stream(self, size: int) -> bool:
        return size in self._tilings

    def learn(self, layout: Layout) -> None:
        """Takes the layout of a good file, so that others of its size can be streamed."""
        size = layout.size
        is_new = size not in self._tilings and len(self._tilings) < _MAX_TILINGS
        if is_new and size <= self._largest and (tiling := self._tiling_of(layout)):
            self._tilings[size] = tiling
            self._reader.keep(layout)

    def read(self, files: Iterable[Any]) -> Iterator[Buffer | DataError | StreamedCheckpoint]:
        """Yields the files in order, an open one as a StreamedCheckpoint after its tiles.

        A caller who adds each whole file as it comes has added every value in the files' order.

        Raises:
            CheckpointError: Tiles came from a damaged file, or from the wrong places in a file.
        """
        for batch in in_batches(files, len(self._copies)):
            yield from self._stream(batch) if isinstance(batch, list) else [batch]

    def _stream(self, files: list[OpenFile]) -> list[StreamedCheckpoint]:
        tiles = [self._tiles_for(file.size, slot) for slot, file in enumerate(files)]
        crcs = [[0] * len(self._tilings[file.size].blocks) for file in files]
        squares = [0.0] * len(files)
        for number, row in enumerate(zip(*tiles, strict=True)):
            position = number * len(self._vector)
            values = self._vector[: self._count - position]
            for slot, (file, tile, so_far) in enumerate(zip(files, row, crcs, strict=True)):
                if file.read_into(tile.parts, tile.offset) != tile.size:
                    raise CheckpointError("it shrank while it was read")
                for block, part in tile.checked:
                    so_far[block] = crc32c(part, so_far[block])
                squares[slot] += sum_of_squares(values)
                self._add_tile(position, values)
        return list(map(self._open, files, self._copies, crcs, squares))

    def _tiles_for(self, size: int, slot: int) -> list["_Tile"]:
        if (size, slot) not in self._tiles:
            vector = self._vector.view(np.uint8).data
            self._tiles[size, slot] = self._tilings[size].tiles(self._copies[slot], vector)
        return self._tiles[size, slot]

    def _open(
        self, file: OpenFile, copy: memoryview, crcs: list[int], squares: float
    ) -> StreamedCheckpoint:
        data = copy[: file.size]
        if self._reader.known_layout(data) is None:
            # Counts of other lengths can make another layout of the same size.
            whole = np.empty(file.size, np.uint8).data
            with contextlib.suppress(CheckpointError):
                self._reader.open(whole[: file.read_into([whole], 0)], limit=0)
        layout = self._reader.known_layout(data)
        if layout is None or self._tiling_of(layout) != self._tilings[file.size]:
            raise CheckpointError("its tensors lie elsewhere than in other files of its size")
        checkpoint = StreamedCheckpoint(data, layout, layout.verify(data, crcs))
        checkpoint.streamed, checkpoint.squares = self._names, squares
        return checkpoint


@dataclasses.dataclass
class _Tile:
    """A stretch of a file, from `offset` on, and the memory that it is read into."""

    offset: int
    size: int = 0
    parts: list[memoryview] = dataclasses.field(default_factory=list)
    checked: list[tuple[int, memoryview]] = dataclasses.field(default_factory=list)
    """What the blocks' CRCs cover of the parts, in order, each with its block's number."""


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """Where the large tensors and the blocks lie in a file, each as a start and a stop."""

    size: int
    large: tuple[tuple[int, int], ...]
    blocks: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, layout: Layout, names: Sequence[str]) -> "_Tiling | None":
        """Returns `None` unless the file holds each tensor in one piece, and in this order."""
        tensors = [layout.tensors[name] for name in names if name in layout.tensors]
        large = tuple((p.span.start, p.span.stop) for tensor in tensors for p in tensor.pieces)
        if not len(large) == len(tensors) == len(names) or list(large) != sorted(large):
            return None
        return cls(layout.size, large, tuple((span.start, span.stop) for span in layout.checked))

    def tiles(self, copy: memoryview, vector: memoryview) -> list[_Tile]:
        """Returns the file's tiles. Each but the last fills `vector`."""
        tiles, filled = [_Tile(0)], 0
        ends = [0, *itertools.chain.from_iterable(self.large), self.size]
        for number, (start, stop) in enumerate(itertools.pairwise(ends)):
            is_large = number % 2 == 1
            while start < stop:
                if is_large and filled == len(vector):
                    tiles.append(_Tile(start))
                    filled = 0
                part = vector[filled : filled + stop - start] if is_large else copy[start:stop]
                tiles[-1].size += len(part)
                tiles[-1].parts.append(part)
                tiles[-1].checked += self._checked(start, part)
                filled += len(part) * is_large
                start += len(part)
        return tiles

    def _checked(self, offset: int, part: memoryview) -> Iterator[tuple[int, memoryview]]:
        first = bisect.bisect(self.blocks, offset, key=operator.itemgetter(1))
        last = bisect.bisect_left(self.blocks, offset + len(part), key=operator.itemgetter(0))
        for number, (start, stop) in enumerate(self.blocks[first:last], first):
            yield number, part[max(start - offset, 0) : stop - offset]
