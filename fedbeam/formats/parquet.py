"""Reads the columns of a Parquet upload, within limits that the file's own claims cannot evade."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedbeam.checkpoints import TensorSpec
from fedbeam.checkpoints.table import read_varint
from fedbeam.compression import Buffer
from fedbeam.errors import DataError, TooLargeError
from fedbeam.formats.columns import Column, concatenate
from fedbeam.formats.fcv1 import STRING
from fedbeam.formats.tables import MAX_ROWS, find_columns, too_many_rows

_MAX_FOOTER_BYTES, _MAX_HEADER_FIELDS = 4 << 20, 1 << 19
_BATCH_ROWS = 1 << 16
_TEXT_TYPES = ("string", "binary")


def read_parquet(
    content: Buffer, wanted: Mapping[str, TensorSpec] | None, limit: int
) -> dict[str, Column]:
    """Returns the wanted columns in their dtypes, or by default all that hold numbers or text.

    Raises:
        DataError: The file is damaged, too large, or its columns do not fit.
    """
    data = bytes(content)
    with _as_damaged():
        if int.from_bytes(data[-8:-4], "little") > _MAX_FOOTER_BYTES and data.endswith(b"PAR1"):
            raise TooLargeError("too large: the Parquet file has too many columns or row groups")
        file = pq.ParquetFile(pa.BufferReader(data), thrift_container_size_limit=1 << 16)
        if file.metadata.num_rows > MAX_ROWS:
            raise too_many_rows()
        fields = list(file.schema_arrow)
        found = {each.name: _natural_dtype(each.type) for each in fields}
        dtypes = {name: dtype for name, dtype in found.items() if dtype is not None}
        if wanted is not None:
            dtypes = {name: spec.dtype for name, spec in wanted.items()}
        places = find_columns([each.name for each in fields], dtypes)
        sources = {name: fields[place].name for name, place in places.items()}
        for name, source in sources.items():
            is_text = found[source] is not None and found[source] == STRING
            is_blank = pa.types.is_null(fields[places[name]].type)
            if not is_blank and (found[source] is None or is_text != (dtypes[name] == STRING)):
                need = "text" if dtypes[name] == STRING else "numbers"
                kind = str(fields[places[name]].type).partition("<")[0].partition("[")[0]
                raise DataError(f"the column {name} holds {kind}; the plan needs {need}")
        parts = {name: [_cast(pa.nulls(0), name, dtypes[name])] for name in sources}
        for batch in _batches(file, data, sorted(set(sources.values())), limit):
            for name, source in sources.items():
                parts[name].append(_cast(batch.column(source), name, dtypes[name]))
        return {name: concatenate(each) for name, each in parts.items()}


def _batches(file: pq.ParquetFile, data: bytes, names: list[str], limit: int) -> Iterator[Any]:
    pages, metadata = _Pages(data), file.metadata
    places = [n for n in range(metadata.num_columns) if file.schema.column(n).path in names]
    chunks = (
        metadata.row_group(g).column(n) for g in range(metadata.num_row_groups) for n in places
    )
    sizes = [size for chunk in chunks for size in pages.sizes(chunk)]
    too_large = TooLargeError(f"too large: its columns expand past {limit:,} bytes")
    if sum(sizes) > limit:
        raise too_large
    # A dictionary can repeat a string in every row, but none is longer than its page.
    step = max(1, min(_BATCH_ROWS, 4 * limit // max([1, *sizes])))
    rows = size = 0
    for batch in file.iter_batches(step, columns=names, use_threads=False):
        rows += batch.num_rows
        size += sum(map(_expanded_bytes, batch.columns))
        if rows > MAX_ROWS or size > limit:
            raise too_many_rows() if rows > MAX_ROWS else too_large
        yield batch


def _expanded_bytes(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type) and _natural_dtype(array.type) == STRING:
        import pyarrow.compute as pc

        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return array.nbytes


def _natural_dtype(kind: pa.DataType) -> np.dtype | None:
    if pa.types.is_dictionary(kind):
        return _natural_dtype(kind.value_type)
    if pa.types.is_nested(kind):
        return None
    if any(word in str(kind) for word in _TEXT_TYPES):
        return STRING
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return np.dtype("f4" if kind == pa.float32() else "f8")
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return np.dtype({pa.int32(): "i4", pa.uint64(): "u8"}.get(kind, "i8"))
    return None


def _cast(array: pa.Array, name: str, dtype: np.dtype) -> Column:
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    if array.null_count:
        raise DataError(f"the column {name} has missing values")
    if dtype == STRING:
        return array.cast(pa.large_binary())
    try:
        return array.cast(pa.from_numpy_dtype(dtype), safe=dtype.kind != "f").to_numpy()
    except pa.ArrowInvalid:
        raise DataError(f"the column {name} holds a number that is no {dtype}") from None


class _Pages:
    """Finds the sizes in a file's page headers, which are the ones that Arrow allocates."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at, self._fields_left = data, 0, _MAX_HEADER_FIELDS

    def sizes(self, chunk: pq.ColumnChunkMetaData) -> Iterator[int]:
        """Yields the uncompressed size of each page of one column chunk."""
        start = chunk.data_page_offset
        if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
            start = chunk.dictionary_page_offset
        self._at, end = start, start + chunk.total_compressed_size
        while self._at < end and chunk.num_values:
            header = self._struct(0)
            if start < 0 or min(header[2], header[3]) < 0:
                raise ValueError("a negative size")
            self._at += header[3]
            yield max(header[2], header[3])

    def _struct(self, depth: int) -> dict[int, int]:
        """Returns the integers of a struct in Thrift's compact protocol, by field."""
        found: dict[int, int] = {}
        number = 0
        while head := self._data[self._at]:
            self._at, self._fields_left = self._at + 1, self._fields_left - 1
            if self._fields_left < 0:
                raise TooLargeError("too large: the Parquet file has too many pages")
            number, kind = number + (head >> 4) if head >> 4 else self._signed(), head & 15
            if kind in (4, 5, 6):
                value = self._signed()
                if found.setdefault(number, value) != value:
                    raise ValueError("a repeated field")
            elif kind == 8:
                size, self._at = read_varint(self._data, self._at, len(self._data))
                self._at += size
            elif kind == 12 and depth < 4:
                self._struct(depth + 1)
            elif kind not in (1, 2):  # Those are true and false. A page's header has no other.
                raise ValueError("an unknown field")
        self._at += 1
        return found

    def _signed(self) -> int:
        value, self._at = read_varint(self._data, self._at, len(self._data))
        return value >> 1 ^ -(value & 1)


@contextlib.contextmanager
def _as_damaged() -> Iterator[None]:
    """Drops the library's words, which may quote a client's data."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError) as error:
        if type(error) in (DataError, TooLargeError):
            raise
        raise DataError("a Parquet file that is damaged, truncated or encrypted") from None
