"""Varints and length-delimited fields, located in place: a protobuf library would copy them."""

from collections.abc import Iterator

import numpy as np

from fedbeam.errors import CheckpointError

Buffer = bytes | bytearray | memoryview

MAX_VARINT_BYTES = 10
_UINT64 = (1 << 64) - 1
_CHUNK_BYTES = 1 << 16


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
