"""Decompresses untrusted gzip data, within a limit on the result's size."""

import contextlib

from isal import isal_zlib

from fedbeam.errors import DataError, TooLargeError

Buffer = bytes | bytearray | memoryview

NO_LIMIT = 1 << 62
GZIP_MAGIC = b"\x1f\x8b"

_GZIP_WINDOW = 31
# A gzipped file may be gzipped once more on its way.
_MAX_LAYERS = 2
# Each member costs a copy of the rest of the file, so small members are fed in small steps.
_FIRST_STEP_AFTER_A_MEMBER = 256


def gunzip(data: Buffer, limit: int = NO_LIMIT, layers: int = _MAX_LAYERS) -> Buffer:
    """Returns a gzip's content. Other data comes back as it is.

    Raises:
        TooLargeError: The content has more than `limit` bytes.
        DataError: The gzip is damaged.
    """
    for _ in range(layers):
        if data[:2] != GZIP_MAGIC:
            break
        try:
            data = _inflate_as_claimed(memoryview(data), limit)
        except isal_zlib.error:  # type: ignore[misc]  # isal's stub mistypes it.
            raise DataError("damaged gzip") from None
    return data


def too_large(limit: int) -> TooLargeError:
    return TooLargeError(f"too large: the file has more than {limit:,} bytes")


def _inflate_as_claimed(data: memoryview, limit: int) -> bytes:
    """Returns the content, trying first with the size that the gzip's last bytes claim.

    malloc can reuse a buffer of just that size, where one that doubles costs page faults.
    """
    claimed = int.from_bytes(data[-4:], "little")
    if claimed < limit:
        with contextlib.suppress(DataError):
            return _inflate(data, claimed)
    return _inflate(data, limit)


def _inflate(data: memoryview, limit: int) -> bytes:
    contents, room, step = [], limit, len(data)
    while data[:2] == GZIP_MAGIC:
        member = isal_zlib.decompressobj(_GZIP_WINDOW)
        while not member.eof:
            if not data:
                raise DataError("truncated gzip")
            fed = data[:step]
            contents.append(member.decompress(fed, room + 1))
            room -= len(contents[-1])
            if room < 0:
                raise TooLargeError(f"too large: its gzip expands past {limit:,} bytes")
            data = data[len(fed) - len(member.unused_data) :]
            step *= 2
        step = _FIRST_STEP_AFTER_A_MEMBER
    if bytes(data).strip(b"\0"):
        raise DataError("damaged gzip: other data follows it")
    return b"".join(contents)
