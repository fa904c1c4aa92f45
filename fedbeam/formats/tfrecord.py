"""Reads and writes TFRecord files, which hold clients' examples and TensorBoard's events."""

import struct
import zlib

from fedbeam.checkpoints.table import crc32c, mask
from fedbeam.compression import Buffer, gunzip
from fedbeam.errors import DataError

_HEADER = struct.Struct("<QI")  # A record's length, and the checksum of that length.
_FOOTER = struct.Struct("<I")
_UNCLOSED = "the file is cut off, or its TFRecordWriter was never closed"


def encode_record(record: bytes) -> bytes:
    """Returns one record with its length and checksums. A file is these end to end."""
    parts = (struct.pack("<Q", len(record)), record)
    return b"".join(part + _FOOTER.pack(mask(crc32c(part))) for part in parts)


def read_records(stored: bytes) -> list[bytes]:
    """Returns the records of a file, which gzip or zlib may have compressed.

    Raises:
        DataError: The file is damaged, cut off or not a TFRecord file.
    """
    # A plain file can start with gzip's magic bytes, so the header's checksum decides.
    data = memoryview(stored if _length_at(stored, 0) is not None else _decompressed(stored))
    records: list[bytes] = []
    at = 0
    while at < len(data):
        length = _length_at(data, at)
        if length is None and not records:
            raise DataError("not a TFRecord file")
        start = at + _HEADER.size
        at = start + (length or 0) + _FOOTER.size
        if at > len(data):
            raise DataError(f"record {len(records) + 1} does not end: {_UNCLOSED}")
        record = data[start : at - _FOOTER.size]
        (checksum,) = _FOOTER.unpack_from(data, at - _FOOTER.size)
        if length is None or mask(crc32c(record)) != checksum:
            raise DataError(f"record {len(records) + 1} is damaged: its checksum is wrong")
        records.append(bytes(record))
    return records


def _length_at(data: Buffer, at: int) -> int | None:
    if len(data) < at + _HEADER.size:
        return None
    length, checksum = _HEADER.unpack_from(data, at)
    return length if mask(crc32c(data[at : at + 8])) == checksum else None


def _decompressed(stored: bytes) -> Buffer:
    is_zlib = stored[:1] == b"\x78" and int.from_bytes(stored[:2], "big") % 31 == 0
    try:
        return zlib.decompress(stored) if is_zlib else gunzip(stored)
    except (zlib.error, DataError) as error:
        kind = "zlib" if is_zlib else "gzip"
        if "truncated" not in str(error):
            raise DataError(f"damaged {kind}") from None
        raise DataError(f"its {kind} stream does not end: {_UNCLOSED}") from None
