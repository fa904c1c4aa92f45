"""Keeps uploads from their first byte until they are stored, in bounded memory and disk."""

import os
import shutil
import sys
import tempfile
import threading

from fedbeam.errors import RoundClosedError, UnavailableError
from fedbeam.serving.connections import Paced, furthest_behind

_BLOCK_BYTES = 256 << 10
_DISK_TO_MEMORY = 64
# The more an upload holds, the faster it must grow: by as much again in this time.
_DOUBLING_SECONDS = 600


class SpoolFile:
    """The room that all of a round's waiting uploads share: a little memory, and then one file.

    A file for each upload would use up the process's open files. This one has no name, so a kill
    leaves nothing behind. Threads may share it.
    """

    def __init__(self, most_bytes: int, upload_limit: int) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        room = min(most_bytes, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        self._free_memory = most_bytes // _DISK_TO_MEMORY
        self._new_blocks = iter(range(max(room, upload_limit) // _BLOCK_BYTES + 1))
        self._free_blocks: list[int] = []
        self._spools: set[Spool] = set()
        self._lock = threading.RLock()

    def new(self) -> "Spool":
        with self._lock:
            self._spools.add(spool := Spool(self))
        return spool

    def holds(self, spool: "Spool") -> bool:
        return spool in self._spools

    def append(self, spool: "Spool", data: bytes) -> None:
        with self._lock:
            self._require_held(spool)
            if not spool.blocks and sys.getsizeof(data) <= self._free_memory:
                self._free_memory -= sys.getsizeof(data)
                spool.in_memory.append(data)
                return
        rest = memoryview(data)
        while rest:
            index, within = divmod(spool.bytes_on_disk, _BLOCK_BYTES)
            with self._lock:
                self._require_held(spool)
                if index == len(spool.blocks):
                    spool.blocks.append(self._take_block(spool))
                offset = spool.blocks[index] * _BLOCK_BYTES + within
                written = os.pwrite(self._file.fileno(), rest[: _BLOCK_BYTES - within], offset)
            spool.bytes_on_disk += written
            rest = rest[written:]

    def read(self, spool: "Spool") -> bytes:
        with self._lock:
            self._require_held(spool)
            pieces = list(spool.in_memory)
        for index, at in enumerate(range(0, spool.bytes_on_disk, _BLOCK_BYTES)):
            size = min(_BLOCK_BYTES, spool.bytes_on_disk - at)
            with self._lock:
                self._require_held(spool)
                offset = spool.blocks[index] * _BLOCK_BYTES
                pieces.append(os.pread(self._file.fileno(), size, offset))
        return b"".join(pieces)

    def clear(self, spool: "Spool") -> None:
        with self._lock:
            self._free_memory += sum(map(sys.getsizeof, spool.in_memory))
            self._free_blocks += spool.blocks
            spool.in_memory, spool.blocks = [], []

    def release(self, spool: "Spool") -> None:
        with self._lock:
            self.clear(spool)
            self._spools.discard(spool)

    def close(self) -> None:
        with self._lock:
            for spool in list(self._spools):
                self.release(spool)
            self._free_blocks.clear()
            self._file.close()

    def _require_held(self, spool: "Spool") -> None:
        if self._file.closed:
            raise RoundClosedError("The round is closed.")
        if spool not in self._spools:
            raise UnavailableError("The upload was too slow, and made room for others.")

    def _take_block(self, spool: "Spool") -> int:
        if not self._free_blocks:
            if (new := next(self._new_blocks, None)) is not None:
                return new
            others = (each for each in self._spools if each.blocks and each is not spool)
            if (slowest := furthest_behind(others)) is None:
                raise UnavailableError("Too many uploads are under way.")
            self.release(slowest)
        return self._free_blocks.pop()


class Spool(Paced):
    """One upload's bytes. Its methods raise UnavailableError if it lacks room, or has lost it."""

    def __init__(self, file: SpoolFile) -> None:
        self._file, self.bytes_on_disk = file, 0
        self.in_memory: list[bytes] = []
        self.blocks: list[int] = []
        """The blocks of the file that hold what follows `in_memory`."""
        self.wait_for_device()

    @property
    def is_kept(self) -> bool:
        return self._file.holds(self)

    def write(self, piece: bytes) -> None:
        self.advance(len(piece), self.bytes_on_disk / _DOUBLING_SECONDS)
        self._file.append(self, piece)

    def replace(self, content: bytes) -> None:
        self._file.clear(self)
        self.bytes_on_disk = 0
        self._file.append(self, content)

    def read(self) -> bytes:
        return self._file.read(self)

    def release(self) -> None:
        self._file.release(self)
