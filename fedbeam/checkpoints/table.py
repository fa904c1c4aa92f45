"""The LevelDB table that holds a checkpoint, and the varints and fields of its entries.

Everything is located in place, where a protobuf library would copy it.
"""

import dataclasses
import itertools
import operator
import struct
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from fedbeam.compression import Buffer
from fedbeam.errors import CheckpointError

MAGIC = bytes.fromhex("57fb808b247547db")
FOOTER_BYTES = 48
CHUNK_OFFSET = struct.Struct("<q")
"""In an appended checkpoint, this follows each table, and says where that table starts."""
_TRAILER_BYTES = 5
_PLAIN, _SNAPPY = 0, 1
_BLOCK_BYTES = 256 << 10
_RESTART_INTERVAL = 16
# An index this large would describe terabytes.
_MAX_INDEX_BYTES = 64 << 20
_MAX_CHUNKS = 20_000

MAX_VARINT_BYTES = 10
_UINT64 = (1 << 64) - 1
_CHUNK_BYTES = 1 << 16

Entry = tuple[bytes, Sequence[Buffer]]
"""A key, and its value in parts."""


@dataclasses.dataclass(frozen=True)
class Block:
    """Where a block's content lies. A compression byte and a CRC follow it."""

    start: int
    stop: int

    def encode(self) -> bytes:
        return varint(self.start) + varint(self.stop - self.start)


def mask(crc: int) -> int:
    """Returns a CRC as LevelDB stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_checkpoint(data: Buffer) -> bool:
    """Whether the data ends as a checkpoint does, plain or appended."""
    return MAGIC in (data[-8:], data[-16:-8])


def find_tables(data: memoryview) -> list[slice]:
    """Returns where a file's tables lie: it is one, or `AppendSlices` has joined several."""
    if data[-len(MAGIC) :] == MAGIC and len(data) >= FOOTER_BYTES:
        return [slice(0, len(data))]
    tables: list[slice] = []
    start = len(data)
    while start:
        stop = start - CHUNK_OFFSET.size
        if stop < FOOTER_BYTES or data[stop - len(MAGIC) : stop] != MAGIC:
            raise malformed("one of its appended chunks has no footer")
        (start,) = CHUNK_OFFSET.unpack_from(data, stop)
        if not 0 <= start <= stop - FOOTER_BYTES:
            raise malformed("the offset of one of its appended chunks is wrong")
        if len(tables) == _MAX_CHUNKS:
            raise CheckpointError(f"too large: it has over {_MAX_CHUNKS:,} appended chunks")
        tables.append(slice(start, stop))
    return tables[::-1]


def append_tables(tables: Iterable[bytes]) -> bytes:
    """Returns the appended checkpoint that has these chunks."""
    joined = bytearray()
    for each in tables:
        joined += each + CHUNK_OFFSET.pack(len(joined))
    return bytes(joined)


def find_blocks(data: memoryview) -> list[Block]:
    """Checks a table's footer and index, and returns its data blocks, whose CRCs are unchecked."""
    footer = len(data) - FOOTER_BYTES
    metaindex, at = _read_handle(data, footer, len(data))
    index, _ = _read_handle(data, at, len(data))
    if data[footer:] != _footer(metaindex, index):
        raise malformed("its footer is damaged")
    _require_adjacent([metaindex, index], metaindex.start, footer)
    _read_block(data, metaindex, _MAX_INDEX_BYTES)
    entries = _read_block(data, index, _MAX_INDEX_BYTES)
    values = read_values(entries, Block(0, len(entries)))
    blocks = [_read_handle(entries, start, stop)[0] for start, stop in values]
    _require_adjacent(blocks, 0, metaindex.start)
    return blocks


def read_values(data: memoryview, block: Block) -> Iterator[tuple[int, int]]:
    """Yields where each entry's value lies. Keys are skipped, as each value has its name."""
    restarts = int.from_bytes(data[max(block.stop - 4, 0) : block.stop], "little")
    at, stop = block.start, block.stop - 4 * (restarts + 1)
    while at < stop:
        _, at = read_varint(data, at, stop)
        key_bytes, at = read_varint(data, at, stop)
        value_bytes, at = read_varint(data, at, stop)
        at += key_bytes + value_bytes
        if at <= stop:
            yield at - value_bytes, at
    if at != stop:
        raise malformed("an entry overruns its block")


def is_compressed(data: memoryview, blocks: Iterable[Block]) -> bool:
    return any(data[block.stop] != _PLAIN for block in blocks)


def decompress(data: memoryview, blocks: Iterable[Block], limit: int) -> bytes:
    """Returns the same table with plain blocks, which together hold at most `limit` bytes."""
    contents: list[Entry] = []
    for block in blocks:
        content = _read_block(data, block, limit)
        limit -= len(content)
        contents.append((b"", [content]))
    return _join_blocks(contents)


def write(entries: Iterable[Entry]) -> bytes:
    """Makes a table of entries, which come in the order of their keys."""
    blocks: list[Entry] = []
    pending: list[Entry] = []
    size = 0
    for key, value in entries:
        if size >= _BLOCK_BYTES:
            blocks.append((pending[-1][0], _block_content(pending, _RESTART_INTERVAL)))
            pending, size = [], 0
        pending.append((key, value))
        size += sum(map(len, value))
    blocks.append((pending[-1][0], _block_content(pending, _RESTART_INTERVAL)))
    return _join_blocks(blocks)


def _read_handle(data: memoryview, at: int, stop: int) -> tuple[Block, int]:
    start, at = read_varint(data, at, stop)
    size, at = read_varint(data, at, stop)
    return Block(start, start + size), at


def _require_adjacent(blocks: Sequence[Block], start: int, stop: int) -> None:
    starts = [*(block.start for block in blocks), stop]
    if starts != [start, *(block.stop + _TRAILER_BYTES for block in blocks)]:
        raise malformed("its blocks do not fill the file")


def _read_block(data: memoryview, block: Block, limit: int) -> memoryview:
    compression, crc = struct.unpack_from("<BI", data, block.stop)
    if mask(crc32c(data[block.start : block.stop + 1])) != crc:
        raise CheckpointError("damaged checkpoint: a block fails its CRC")
    content = data[block.start : block.stop]
    if compression == _PLAIN:
        return content
    if compression != _SNAPPY:
        raise malformed("a block has an unknown compression")
    import cramjam  # TensorFlow never compresses, so this is rarely worth its import time.

    size, _ = read_varint(content, 0, len(content))
    # Snappy cannot expand data more than 22 times, whatever its header claims.
    if size > min(limit, 32 * len(content)):
        raise CheckpointError("too large: a Snappy block expands past the limit")
    try:
        return memoryview(bytes(cramjam.snappy.decompress_raw(content)))
    except cramjam.DecompressionError:
        raise malformed("a Snappy block is damaged") from None


def _block_content(entries: Sequence[Entry], restart_interval: int) -> list[Buffer]:
    parts: list[Buffer] = []
    restarts, size, last_key = [], 0, b""
    for position, (key, value) in enumerate(entries):
        if position % restart_interval == 0:
            restarts.append(size)
            last_key = b""
        shared = sum(itertools.takewhile(bool, map(operator.eq, key, last_key)))
        value_bytes = sum(map(len, value))
        head = varint(shared) + varint(len(key) - shared) + varint(value_bytes) + key[shared:]
        parts += [head, *value]
        size += len(head) + value_bytes
        last_key = key
    restarts = restarts or [0]
    return [*parts, struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))]


def _join_blocks(blocks: Sequence[Entry]) -> bytes:
    """Lays out blocks, each given with its last key, and adds the index and footer."""
    parts: list[Buffer] = []
    size = 0

    def append(content: Sequence[Buffer]) -> Block:
        nonlocal size
        crc = 0
        for part in (*content, bytes([_PLAIN])):
            crc = crc32c(part, crc)
        block = Block(size, size + sum(map(len, content)))
        parts.extend([*content, struct.pack("<BI", _PLAIN, mask(crc))])
        size = block.stop + _TRAILER_BYTES
        return block

    handles = [(key, [append(content).encode()]) for key, content in blocks]
    footer = _footer(append(_block_content([], 1)), append(_block_content(handles, 1)))
    return b"".join([*parts, footer])


def _footer(metaindex: Block, index: Block) -> bytes:
    return (metaindex.encode() + index.encode()).ljust(FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC


def malformed(cause: str) -> CheckpointError:
    return CheckpointError(f"malformed checkpoint: {cause}")


def read_varint(data: Buffer, at: int, stop: int) -> tuple[int, int]:
    """Returns the number that starts at `at`, and where it ends."""
    value = shift = 0
    while at < stop and shift < 7 * MAX_VARINT_BYTES:
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value & _UINT64, at
        shift += 7
    raise malformed("a number does not end")


def read_fields(data: Buffer, at: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yields the number, start and stop of a message's length-delimited fields."""
    while at < stop:
        tag, at = read_varint(data, at, stop)
        value, at = read_varint(data, at, stop)
        if tag & 7 == 0:
            continue
        if tag & 7 != 2 or at + value > stop:
            raise malformed("a field overruns its message")
        yield tag >> 3, at, at + value
        at += value


def read_varints(data: memoryview, count: int, dtype: np.dtype) -> np.ndarray:
    """Decodes exactly `count` packed numbers, in chunks that bound the working memory."""
    values = np.empty(count, dtype)
    raw = np.frombuffer(data, np.uint8)
    at = done = 0
    while at < len(raw):
        chunk = raw[at : at + _CHUNK_BYTES]
        lasts = np.flatnonzero(chunk < 0x80)
        lengths = np.diff(lasts, prepend=-1)
        if not 0 < len(lasts) <= count - done or (longest := lengths.max()) > MAX_VARINT_BYTES:
            break
        numbers = chunk[lasts].astype(np.uint64)
        for back in range(1, longest):
            longer = (numbers << 7) | (chunk.take(lasts - back, mode="clip") & 0x7F)
            np.copyto(numbers, longer, where=lengths > back)
        values[done : done + len(lasts)] = numbers
        at += int(lasts[-1]) + 1
        done += len(lasts)
    if (at, done) != (len(raw), count):
        raise malformed("its values do not fill its shape")
    return values


def varint(value: int) -> bytes:
    groups = bytearray()
    while value > 0x7F:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    groups.append(value)
    return bytes(groups)


def varints(values: np.ndarray) -> bytes:
    """Packs whole numbers. As in protobuf, a negative one takes ten bytes."""
    chunks = []
    for at in range(0, len(values), _CHUNK_BYTES):
        numbers = values[at : at + _CHUNK_BYTES].astype(np.int64).view(np.uint64)
        shifts = np.arange(0, max(int(numbers.max()).bit_length(), 1), 7, dtype=np.uint64)
        rests = numbers[:, None] >> shifts
        groups = rests.astype(np.uint8) & 0x7F
        groups[rests > 0x7F] |= 0x80
        chunks.append(groups[(rests > 0) | (shifts == 0)].tobytes())
    return b"".join(chunks)


def field(number: int, *parts: Buffer) -> list[Buffer]:
    """A length-delimited field, left in parts so that its content is copied only once."""
    return [varint(number << 3 | 2) + varint(sum(map(len, parts))), *parts]
