"""Cuts a checkpoint file into tiles.

A file's bulk is the values of its large float32 tensors, end to end. A tile is the stretch of the
file that holds the next few megabytes of the bulk. One system call reads it: the values into one
aligned vector, and the bytes between them into a hollow copy of the file.
"""

import bisect
import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from fedbeam.checkpoints.layout import Layout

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
