"""A table's columns in memory: numbers in NumPy, and strings in Arrow, which packs them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fedbeam.checkpoints import TensorSpec
from fedbeam.compression import Buffer
from fedbeam.formats import fcv1
from fedbeam.formats.fcv1 import STRING, Content

Column = Any
"""A NumPy vector, or a `pyarrow.LargeBinaryArray` with no nulls. Both can `take` and be sliced."""


def join_contents(contents: Sequence[Content], dtype: np.dtype) -> Column:
    """Returns stored tensors of one dtype, end to end in one column."""
    values = contents[0][1] if len(contents) == 1 else b"".join([each[1] for each in contents])
    if dtype != STRING:
        return np.require(np.frombuffer(values, dtype), requirements="A")
    lengths = fcv1.read_lengths(b"".join([each[0] for each in contents]))
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    np.cumsum(offsets, out=offsets)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers)


def from_array(array: np.ndarray) -> Column:
    return join_contents([fcv1.content_of(array)], array.dtype)


def to_array(column: Column) -> np.ndarray:
    """Returns a column in NumPy, with its strings as bytes."""
    return column if isinstance(column, np.ndarray) else column.to_numpy(zero_copy_only=False)


def dtype_of(column: Column) -> np.dtype:
    return column.dtype if isinstance(column, np.ndarray) else STRING


def string_parts(column: Column) -> tuple[np.ndarray, memoryview]:
    """Returns the strings' offsets, with the end of the last, and the bytes that they index."""
    _, offsets, values = column.buffers()
    if not len(column):
        return np.zeros(1, np.int64), memoryview(b"")
    bounds = np.frombuffer(offsets, np.int64)[column.offset : column.offset + len(column) + 1]
    return bounds, memoryview(values if values and values.size else b"").cast("B")


def count_bytes(column: Column) -> int:
    """Returns a column's size in memory, in a way that no version of Arrow changes."""
    if isinstance(column, np.ndarray):
        return column.nbytes
    bounds, _ = string_parts(column)
    return bounds.nbytes + int(bounds[-1] - bounds[0])


def to_content(column: Column) -> Content:
    """Returns a column as FCv1 stores it. The values are not copied."""
    if isinstance(column, np.ndarray):
        return b"", np.ascontiguousarray(column).reshape(-1).view(np.uint8).data
    bounds, values = string_parts(column)
    return fcv1.encode_lengths(np.diff(bounds)), values[bounds[0] : bounds[-1]]


def to_record(name: str, column: Column) -> list[Buffer]:
    """Returns the FCv1 record of a column, or of numbers in any shape."""
    shape = column.shape if isinstance(column, np.ndarray) else (len(column),)
    return fcv1.record(TensorSpec(name, dtype_of(column), shape), to_content(column))


def drain(columns: dict[str, Column]) -> Iterator[Buffer]:
    """Yields the records of columns, and frees each as soon as it has been taken."""
    for name in list(columns):
        yield from to_record(name, columns.pop(name))
        pa.default_memory_pool().release_unused()


def concatenate(columns: Sequence[Column]) -> Column:
    if len(columns) == 1:
        return columns[0]
    is_numbers = isinstance(columns[0], np.ndarray)
    return np.concatenate(columns) if is_numbers else pa.concat_arrays(columns)
