"""What may come around a checkpoint or in its place: gzip, and formats that we can only name."""

import contextlib
import re

from isal import isal_zlib

from fedbeam.checkpoints import table
from fedbeam.checkpoints.wire import Buffer
from fedbeam.errors import CheckpointError

_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW = 31
# A gzipped file may be gzipped once more on its way.
_MAX_LAYERS = 2
# Each member costs a copy of the rest of the file, so small members are fed in small steps.
_FIRST_STEP_AFTER_A_MEMBER = 256

NO_LIMIT = 1 << 62


def gunzip(data: Buffer, limit: int = NO_LIMIT) -> Buffer:
    """Returns a gzip's content, of at most `limit` bytes. Other data comes back as it is."""
    for _ in range(_MAX_LAYERS):
        if data[:2] != _GZIP_MAGIC:
            break
        try:
            data = _inflate_as_claimed(memoryview(data), limit)
        except isal_zlib.error:  # type: ignore[misc]  # isal's stub mistypes it.
            raise CheckpointError("damaged gzip") from None
    return data


def _inflate_as_claimed(data: memoryview, limit: int) -> bytes:
    """A gzip ends with its last member's size. A buffer of just that size is one that malloc can
    reuse for the next file, where one that doubles past it costs a page fault for each page."""
    if (claimed := int.from_bytes(data[-4:], "little")) < limit:
        with contextlib.suppress(CheckpointError):
            return _inflate(data, claimed)
    return _inflate(data, limit)


def _inflate(data: memoryview, limit: int) -> bytes:
    contents, room, step = [], limit, len(data)
    while data[:2] == _GZIP_MAGIC:
        member = isal_zlib.decompressobj(_GZIP_WINDOW)
        while not member.eof:
            if not data:
                raise CheckpointError("truncated gzip")
            fed = data[:step]
            contents.append(member.decompress(fed, room + 1))
            room -= len(contents[-1])
            if room < 0:
                raise CheckpointError(f"too large: its gzip expands past {limit:,} bytes")
            data = data[len(fed) - len(member.unused_data) :]
            step *= 2
        step = _FIRST_STEP_AFTER_A_MEMBER
    if bytes(data).strip(b"\0"):
        raise CheckpointError("damaged gzip: other data follows it")
    return b"".join(contents)


def require_table(data: memoryview) -> None:
    """Raises, with the best name for what the data is, unless it ends as a table does."""
    if len(data) < table.FOOTER_BYTES or data[-len(table.MAGIC) :] != table.MAGIC:
        raise CheckpointError(_identify(data))


def _identify(data: memoryview) -> str:
    if not data:
        return "empty file"
    if data[:4] == b"FCv1":
        return "an FCv1 analytics report, a format that fedbeam does not read yet"
    if re.match(rb"\s*\{", data) and re.search(rb'"encryptedPayload"', data):
        return "an encrypted upload (encryptedPayload), a format that fedbeam does not read yet"
    if re.search(re.escape(table.MAGIC), data):
        return "other data follows the checkpoint's end"
    return "not a checkpoint in TensorFlow's single-file format, or a truncated one"


def explain(data: memoryview, error: CheckpointError) -> CheckpointError:
    """Names two other formats that end as a checkpoint does, where one is why it failed."""
    if re.search(re.escape(table.MAGIC), data[: -table.FOOTER_BYTES]):
        return CheckpointError(
            "several checkpoints joined by AppendSlices, a format that fedbeam does not read yet"
        )
    # A bundle's first entry has an empty key, and starts with its number of shards.
    if data[:2] == b"\0\0" and data[3:4] == b"\x08":
        return CheckpointError("the index of a TensorFlow bundle, not a single-file checkpoint")
    return error
