"""Reads the columns of a Parquet upload, within size limits that hold even if its metadata lies."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedbeam.checkpoints import TensorSpec
from fedbeam.checkpoints.table import read_varint
from fedbeam.compression import Buffer
from fedbeam.errors import DataError, TooLargeError
from fedbeam.formats.columns import Column, concatenate
from fedbeam.formats.fcv1 import STRING
from fedbeam.formats.tables import MAX_ROWS, find_columns, too_many_rows

_MAX_FOOTER_BYTES, _MAX_THRIFT_VALUES, _MAX_DEPTH = 4 << 20, 1 << 20, 16
_BATCH_ROWS = 1 << 16
_MAX_FIXED_WIDTH = 1 << 16  # Arrow allocates at least 1,024 rows, however small the batch.
_TEXT_TYPES = ("string", "binary")

# Thrift's types. A boolean takes a byte only in a list.
_BOOLEANS, _INTEGERS, _BINARY, _LIST, _STRUCT = (1, 2), (4, 5, 6), 8, 9, 12
_FIXED_BYTES = {1: 1, 2: 1, 3: 1, 7: 8}
# Parquet's fields: from the footer to a column chunk, of that chunk, and of a page's header.
_ROW_GROUPS, _COLUMNS, _METADATA = 4, 1, 3
_VALUE_COUNT, _CHUNK_BYTES, _DATA_OFFSET, _DICTIONARY_OFFSET = 5, 7, 9, 11
_PLAIN_BYTES, _STORED_BYTES, _DICTIONARY, _ENTRIES = 2, 3, 7, 1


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
            raise _too_many_parts()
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
        for name in sources:
            _require_kind(name, fields[places[name]].type, dtypes[name])
        parts = {name: [_cast(pa.nulls(0), name, dtypes[name])] for name in sources}
        for batch in _batches(file, data, set(sources.values()), limit):
            for name, source in sources.items():
                parts[name].append(_cast(batch.column(source), name, dtypes[name]))
        return {name: concatenate(each) for name, each in parts.items()}


def _batches(
    file: pq.ParquetFile, data: bytes, names: Collection[str], limit: int
) -> Iterator[Any]:
    """Yields top-level columns in batches that are small enough to expand safely."""
    leaves = {n: file.schema.column(n) for n in range(len(file.schema))}
    # By index, since pyarrow takes a name with a dot for a nested column's too.
    places = [n for n, leaf in leaves.items() if leaf.name == leaf.path and leaf.name in names]
    sizes = list(_page_sizes(data, places))
    too_large = TooLargeError(f"too large: its columns expand past {limit:,} bytes")
    # A column of fixed width takes that width in every row, null or not.
    width = max([1, *(leaves[n].length for n in places)])
    if sum(sizes) > limit or width > _MAX_FIXED_WIDTH:
        raise too_large
    # A dictionary can repeat a string in every row, but none is longer than its page.
    step = max(1, min(_BATCH_ROWS, 4 * limit // max([width, *sizes])))
    rows = size = 0
    for batch in file.reader.iter_batches(
        step, range(file.num_row_groups), places, use_threads=False
    ):
        rows += batch.num_rows
        size += sum(map(_expanded_bytes, batch.columns))
        if rows > MAX_ROWS or size > limit:
            raise too_many_rows() if rows > MAX_ROWS else too_large
        yield batch


def _expanded_bytes(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type) and _natural_dtype(array.type) == STRING:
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


def _require_kind(name: str, kind: pa.DataType, wanted: np.dtype) -> None:
    found = _natural_dtype(kind)
    if not pa.types.is_null(kind) and (found is None or found.hasobject != wanted.hasobject):
        label = str(kind).partition("<")[0].partition("[")[0]  # The rest may quote the client.
        need = "text" if wanted.hasobject else "numbers"
        raise DataError(f"the column {name} holds {label}; the plan needs {need}")


def _cast(array: pa.Array, name: str, dtype: np.dtype) -> Column:
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    if array.null_count:
        raise DataError(f"the column {name} has missing values")
    if dtype == STRING:
        return array.cast(pa.large_binary())
    if pa.types.is_decimal(array.type) and dtype.kind == "f":
        # Arrow's direct cast often misses the nearest float, which the same digits give in CSV.
        array = array.cast(pa.string()).cast(pa.float64())
    with contextlib.suppress(pa.ArrowInvalid):
        numbers = array.cast(pa.from_numpy_dtype(dtype), safe=dtype.kind != "f").to_numpy()
        # Even a safe cast to float32 makes a number that is too large infinite.
        if array.type != pa.float64() or (np.isinf(numbers) == np.isinf(array.to_numpy())).all():
            return numbers
    raise DataError(f"the column {name} holds a number that does not fit {dtype}")


def _page_sizes(data: bytes, places: list[int]) -> Iterator[int]:
    """Yields the size of each page of some columns. Those are what Arrow allocates."""
    # Not through pyarrow's `ColumnChunkMetaData`, which aborts the process on some footers.
    thrift = _Thrift(data, len(data) - 8 - int.from_bytes(data[-8:-4], "little"))
    for group in thrift.value(_STRUCT).get(_ROW_GROUPS, ()):
        for chunk in (group[_COLUMNS][place][_METADATA] for place in places):
            thrift.at = chunk[_DATA_OFFSET]
            if 0 < chunk.get(_DICTIONARY_OFFSET, 0) < thrift.at:
                thrift.at = chunk[_DICTIONARY_OFFSET]
            end = thrift.at + chunk[_CHUNK_BYTES]
            while chunk[_VALUE_COUNT] and thrift.at < end:
                header = thrift.value(_STRUCT)
                if min(header[_PLAIN_BYTES], header[_STORED_BYTES]) < 0:
                    raise ValueError("a negative size")
                if header.get(_DICTIONARY, {}).get(_ENTRIES, 0) > header[_PLAIN_BYTES]:
                    raise ValueError("a dictionary that its page cannot hold")
                thrift.at += header[_STORED_BYTES]
                yield max(header[_PLAIN_BYTES], header[_STORED_BYTES])


class _Thrift:
    """Reads Thrift's compact protocol. A struct is a dict by field, and text is skipped."""

    def __init__(self, data: bytes, at: int) -> None:
        self._data, self.at, self._values_left = data, at, _MAX_THRIFT_VALUES

    def value(self, kind: int, depth: int = 0) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise _too_many_parts()
        if self.at < 0 or depth > _MAX_DEPTH:
            raise ValueError("a value out of reach")
        if kind in _INTEGERS:
            number = self._varint()
            return number >> 1 ^ -(number & 1)
        if kind == _LIST:
            size, kind = divmod(self._byte(), 16)
            return [
                self.value(kind, depth + 1) for _ in range(size if size < 15 else self._varint())
            ]
        if kind == _STRUCT:
            return self._struct(depth)
        size = self._varint() if kind == _BINARY else _FIXED_BYTES[kind]
        self.at += size
        return None

    def _struct(self, depth: int) -> dict[int, Any]:
        found: dict[int, Any] = {}
        number = 0
        while head := self._byte():
            step, kind = divmod(head, 16)
            following = number + step if step else self.value(_INTEGERS[0])
            # Arrow would take the last of a repeated field, and its numbers wrap at 16 bits.
            if not number < following < 1 << 15:
                raise ValueError("a field out of order")
            number = following
            found[number] = None if kind in _BOOLEANS else self.value(kind, depth + 1)
        return found

    def _byte(self) -> int:
        self.at += 1
        return self._data[self.at - 1]

    def _varint(self) -> int:
        number, self.at = read_varint(self._data, self.at, len(self._data))
        return number


def _too_many_parts() -> TooLargeError:
    return TooLargeError("too large: the Parquet file has too many columns, row groups or pages")


@contextlib.contextmanager
def _as_damaged() -> Iterator[None]:
    """Replaces Arrow's error messages, which may quote a client's data."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # The file is in memory, so whatever fails, its bytes are the cause.
        if type(error) in (DataError, TooLargeError):
            raise
        raise DataError("a Parquet file that is damaged, truncated or encrypted") from None
