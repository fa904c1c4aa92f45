"""The dtypes that a checkpoint can hold, and a tensor's name, dtype and shape."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from fedbeam.errors import CheckpointError
from fedbeam.protos import tensors_pb2 as pb

Tensors = Mapping[str, np.ndarray]
"""Tensors by name. Strings are `bytes` in arrays of objects."""

Shape = tuple[int | None, ...] | None

DTYPES: dict[int, np.dtype] = {
    number: np.dtype(name)
    for number, name in {
        # First, so that the plain integer types win when this table is read backwards.
        pb.DT_QINT8: "int8",
        pb.DT_QUINT8: "uint8",
        pb.DT_QINT16: "int16",
        pb.DT_QUINT16: "uint16",
        pb.DT_QINT32: "int32",
        pb.DT_BOOL: "bool",
        pb.DT_INT8: "int8",
        pb.DT_UINT8: "uint8",
        pb.DT_INT16: "int16",
        pb.DT_UINT16: "uint16",
        pb.DT_INT32: "int32",
        pb.DT_INT64: "int64",
        pb.DT_HALF: "float16",
        pb.DT_FLOAT: "float32",
        pb.DT_DOUBLE: "float64",
        pb.DT_COMPLEX64: "complex64",
        pb.DT_COMPLEX128: "complex128",
        pb.DT_STRING: "object",
    }.items()
}
DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}

# These lie in the file as little-endian arrays. The other numbers are varints.
RAW_DTYPES = frozenset(map(np.dtype, ["float32", "float64", "complex64", "complex128"]))

_VALUE_FIELDS = {
    np.dtype(name): pb.TensorProto.DESCRIPTOR.fields_by_name[field]
    for name, field in {
        **dict.fromkeys(["int8", "uint8", "int16", "uint16", "int32"], "int_val"),
        "bool": "bool_val",
        "int64": "int64_val",
        "float16": "half_val",
        "float32": "float_val",
        "float64": "double_val",
        "complex64": "scomplex_val",
        "complex128": "dcomplex_val",
        "object": "string_val",
    }.items()
}
VALUE_FIELD_NAMES = {dtype: field.name for dtype, field in _VALUE_FIELDS.items()}
VALUE_FIELD_NUMBERS = {dtype: field.number for dtype, field in _VALUE_FIELDS.items()}


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """`None` stands for an unknown dimension, or in place of the shape for an unknown rank."""

    name: str
    dtype: np.dtype
    shape: Shape

    @classmethod
    def from_proto(cls, name: str, dtype: int, shape: pb.TensorShapeProto | None) -> "TensorSpec":
        if dtype not in DTYPES:
            label = pb.DataType.Name(dtype) if dtype in pb.DataType.values() else dtype
            raise CheckpointError(f"{name} has the dtype {label}, which checkpoints cannot hold")
        if shape is None or shape.unknown_rank:
            return cls(name, DTYPES[dtype], None)
        return cls(name, DTYPES[dtype], tuple(d.size if d.size >= 0 else None for d in shape.dim))

    @property
    def known_shape(self) -> tuple[int, ...] | None:
        if self.shape is None or None in self.shape:
            return None
        return tuple(size or 0 for size in self.shape)

    @property
    def known_bytes(self) -> int:
        """In memory; 0 if the shape is open."""
        return (self.size or 0) * self.dtype.itemsize

    @property
    def size(self) -> int | None:
        return None if self.known_shape is None else math.prod(self.known_shape)

    @property
    def type(self) -> str:
        """Such as `float32[4, ?]`."""
        dtype = "string" if self.dtype.kind == "O" else self.dtype.name
        if self.shape is None:
            return f"{dtype}[...]"
        return f"{dtype}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"

    def admits(self, other: "TensorSpec") -> bool:
        if self.shape is None or other.shape is None:
            return self.dtype == other.dtype
        return (self.dtype, len(self.shape)) == (other.dtype, len(other.shape)) and all(
            size in (None, actual) for size, actual in zip(self.shape, other.shape, strict=True)
        )
