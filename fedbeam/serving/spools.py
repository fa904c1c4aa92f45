"""Keeps uploads on disk from their first byte to their submit, within a limit."""

import os
import shutil
import tempfile
import threading

from fedbeam.errors import RoundClosedError, UnavailableError
from fedbeam.serving.connections import Paced, furthest_behind

_BLOCK_BYTES = 256 << 10
# The more an upload holds, the faster it must grow: by as much again in this time.
_DOUBLING_SECONDS = 600


class SpoolFile:
    """One file whose blocks hold all of a round's waiting uploads. Threads may share it.

    A file for each upload would use up the process's open files. This one has no name, so a kill
    leaves nothing behind.
    """

    def __init__(self, most_bytes: int, upload_limit: int) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        room = min(most_bytes, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        self._most_blocks = max(room, upload_limit) // _BLOCK_BYTES + 1
        self._made_blocks = 0
        self._free_blocks: list[int] = []
        self._blocks: dict[Spool, list[int]] = {}
        self._lock = threading.RLock()

    def new(self) -> "Spool":
        spool = Spool(self)
        with self._lock:
            self._blocks[spool] = []
        return spool

    def holds(self, spool: "Spool") -> bool:
        return spool in self._blocks

    def append(self, spool: "Spool", data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            index, within = divmod(spool.size, _BLOCK_BYTES)
            with self._lock:
                if index == len(self._blocks_of(spool)):
                    self._add_block(spool)
                offset = self._blocks_of(spool)[index] * _BLOCK_BYTES + within
                written = os.pwrite(self._file.fileno(), rest[: _BLOCK_BYTES - within], offset)
            spool.size += written
            rest = rest[written:]

    def read(self, spool: "Spool") -> bytes:
        pieces = []
        for index, at in enumerate(range(0, spool.size, _BLOCK_BYTES)):
            with self._lock:
                offset = self._blocks_of(spool)[index] * _BLOCK_BYTES
                size = min(_BLOCK_BYTES, spool.size - at)
                pieces.append(os.pread(self._file.fileno(), size, offset))
        return b"".join(pieces)

    def release(self, spool: "Spool") -> None:
        with self._lock:
            self._free_blocks += self._blocks.pop(spool, [])

    def close(self) -> None:
        with self._lock:
            self._blocks.clear()
            self._free_blocks.clear()
            self._file.close()

    def _blocks_of(self, spool: "Spool") -> list[int]:
        if self._file.closed:
            raise RoundClosedError("The round is closed.")
        if spool not in self._blocks:
            raise UnavailableError("The upload was too slow, and made room for others.")
        return self._blocks[spool]

    def _add_block(self, spool: "Spool") -> None:
        if not self._free_blocks and self._made_blocks < self._most_blocks:
            self._free_blocks.append(self._made_blocks)
            self._made_blocks += 1
        if not self._free_blocks:
            others = (each for each, blocks in self._blocks.items() if blocks and each is not spool)
            if (slowest := furthest_behind(others)) is None:
                raise UnavailableError("Too many uploads are under way.")
            self.release(slowest)
        self._blocks[spool].append(self._free_blocks.pop())


class Spool(Paced):
    """One upload's bytes. Its methods raise UnavailableError if it lacks room, or has lost it."""

    def __init__(self, file: SpoolFile) -> None:
        self._file, self.size = file, 0
        self.wait_for_device()

    @property
    def is_kept(self) -> bool:
        return self._file.holds(self)

    def write(self, piece: bytes) -> None:
        self.advance(len(piece), self.size / _DOUBLING_SECONDS)
        self._file.append(self, piece)

    def replace(self, content: bytes) -> None:
        self.size = 0
        self._file.append(self, content)

    def read(self) -> bytes:
        return self._file.read(self)

    def release(self) -> None:
        self._file.release(self)
