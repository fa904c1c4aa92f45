"""Keeps many reads under way, within a bound on their bytes, and yields them in order."""

import collections
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import TypeVar

READ_AHEAD_BYTES = 64 << 20
_READ_AHEAD_FILES = 512

_Content = TypeVar("_Content")
_File = TypeVar("_File")


def read_ahead(
    files: Mapping[_File, int | None],
    limit: int,
    start: Callable[[_File, int], Future[_Content | None]],
) -> Iterator[_Content | None]:
    """`start(path, most)` begins a read, which comes to `None` if there are over `most` bytes."""
    reads: collections.deque[tuple[_File, int, Future[_Content | None] | None]] = (
        collections.deque()
    )
    reserved = 0

    def finish_oldest() -> _Content | None:
        nonlocal reserved
        path, room, read = reads.popleft()
        reserved -= room
        content = read.result() if read else None
        if read and content is None and room < limit:  # It has grown since it was listed.
            return start(path, limit).result()
        return content

    try:
        for path, size in files.items():
            room = limit if size is None else size
            if room > limit:
                reads.append((path, 0, None))
                continue
            while reads and (reserved + room > READ_AHEAD_BYTES or len(reads) >= _READ_AHEAD_FILES):
                yield finish_oldest()
            reads.append((path, room, start(path, room)))
            reserved += room
        while reads:
            yield finish_oldest()
    finally:
        for _, _, read in reads:
            if read:
                read.cancel()
