"""Named tensors in memory: their dtypes and shapes, what their names mean, and how they differ."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np

from fedbeam.errors import CheckpointError
from fedbeam.protos import tensors_pb2 as pb

Tensors = Mapping[str, np.ndarray]
"""Tensors by name. Strings are `bytes` in arrays of objects."""

Shape = tuple[int | None, ...] | None

LARGE_BYTES = 64 << 10
"""Below this size, copying a tensor costs less than one more call to NumPy."""

_ALIGNMENT = 64
_CACHED_VALUES = 1 << 19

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
    """A tensor's name, dtype and shape. `None` is an unknown dimension, or an unknown rank."""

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
        """The shape, or None if any of it is unknown."""
        return None if None in (self.shape or ()) else cast("tuple[int, ...] | None", self.shape)

    @property
    def known_bytes(self) -> int:
        """The size in memory, or 0 if the shape is open."""
        return (self.size or 0) * self.dtype.itemsize

    @property
    def size(self) -> int | None:
        return None if self.known_shape is None else math.prod(self.known_shape)

    @property
    def type(self) -> str:
        """The dtype and shape as text, such as `float32[4, ?]`."""
        dtype = "string" if self.dtype.kind == "O" else self.dtype.name
        if self.shape is None:
            return f"{dtype}[...]"
        return f"{dtype}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"

    def admits(self, other: "TensorSpec") -> bool:
        """Whether the other has this dtype, and this shape as far as that is known."""
        if self.shape is None or other.shape is None:
            return self.dtype == other.dtype
        return (self.dtype, len(self.shape)) == (other.dtype, len(other.shape)) and all(
            size in (None, actual) for size, actual in zip(self.shape, other.shape, strict=True)
        )


def require_specs(found: Mapping[str, TensorSpec], required: Iterable[TensorSpec]) -> None:
    """Raises CheckpointError unless each required tensor is there, with its dtype and shape."""
    for spec in required:
        if spec.name not in found:
            raise CheckpointError(f"{spec.name} is missing")
        if not spec.admits(found[spec.name]):
            raise CheckpointError(
                f"{spec.name} is {found[spec.name].type}; the plan needs {spec.type}"
            )


def is_float(dtype: np.dtype) -> bool:
    """Whether it is a real floating-point type, bfloat16 and the like included."""
    return "float" in dtype.name


def specs_of(tensors: Tensors) -> dict[str, TensorSpec]:
    return {name: TensorSpec(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def aligned_empty(count: int, dtype: np.dtype) -> np.ndarray:
    """Returns memory on a cache line, which NumPy adds faster and TensorFlow need not copy."""
    size = count * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype)


def aligned_copy(tensor: np.ndarray) -> np.ndarray:
    if tensor.dtype.hasobject or tensor.nbytes < LARGE_BYTES:
        return tensor.copy()
    copy = aligned_empty(tensor.size, tensor.dtype).reshape(tensor.shape)
    copy[...] = tensor
    return copy


def state_names(names: Iterable[str]) -> list[str]:
    """Returns the names in a savepoint, less those of its round's metrics."""
    return [name for name in names if name.partition("/")[0] != "metrics"]


def model_weights(names: Iterable[str]) -> list[str]:
    """Returns the names that TFF's learning processes mark as the model. Other plans mark none."""
    return [name for name in state_names(names) if "model_weights" in name]


@dataclasses.dataclass(frozen=True)
class TensorDifference:
    """How one tensor differs between two files."""

    name: str
    description: str
    largest: float | None = None
    """The largest absolute difference, where the tensors have numbers to compare."""


def compare(first: Tensors, second: Tensors) -> list[TensorDifference]:
    """Returns how each tensor differs, for those that do."""
    differences = []
    for name in sorted({*first, *second}):
        types = [_type(tensors, name) for tensors in (first, second)]
        if types[0] != types[1]:
            differences.append(TensorDifference(name, " against ".join(types)))
            continue
        a, b = first[name], second[name]
        unequal = np.asarray((a != b) & ((a == a) | (b == b)))  # NaN equals NaN here.
        if count := int(unequal.sum()):
            description, largest = f"{count:,} of {a.size:,} values differ", None
            if a.dtype.kind in "iuc" or is_float(a.dtype):
                wide = {"i": object, "u": object, "c": complex}.get(a.dtype.kind, float)
                largest = float(np.max(abs(a[unequal].astype(wide) - b[unequal].astype(wide))))
                description += f", by up to {largest:.3g}"
            differences.append(TensorDifference(name, description, largest))
    return differences


def distance(old: Tensors, new: Tensors) -> float | None:
    """Returns the L2 distance between two savepoints' models, or all floats if none is marked."""
    floats = [
        name
        for name in state_names(new)
        if new[name].dtype.kind == "f" and _type(old, name) == _type(new, name)
    ]
    squares = 0.0
    with np.errstate(all="ignore"):
        for name in model_weights(floats) or floats:
            change = np.subtract(new[name], old[name], dtype=np.result_type(new[name], "f4"))
            squares += sum_of_squares(change.ravel())
    return squares**0.5 if floats and np.isfinite(squares) else None


def model_norm(state: Tensors) -> float:
    """Returns the L2 norm of the floats that a savepoint marks as the model."""
    model = (state[name] for name in model_weights(state) if state[name].dtype.kind == "f")
    with np.errstate(all="ignore"):
        return math.sqrt(sum(sum_of_squares(tensor.ravel()) for tensor in model))


def sum_of_squares(vector: np.ndarray) -> float:
    """Returns a vector's sum of squares, to about five digits. NumPy's warnings should be off.

    For values in the range of float32, the result is finite exactly if they all are.
    """
    if len(vector) > _CACHED_VALUES:
        starts = range(0, len(vector), _CACHED_VALUES)
        return sum(sum_of_squares(vector[start : start + _CACHED_VALUES]) for start in starts)
    if not (vector.flags.aligned and vector.dtype.char in "fd"):
        vector = abs(vector) if vector.dtype.kind == "c" else vector
        vector = vector.astype(np.result_type(vector, np.float32))
    squares = float(vector.dot(vector))
    if squares == math.inf and vector.dtype.char == "f":
        return sum_of_squares(vector.astype(float))
    return squares


def newly_non_finite(old: Tensors, new: Tensors) -> list[str]:
    """Returns the tensors of `new` that have gained a NaN or an infinity."""
    names = []
    for name, after in new.items():
        if after.dtype.kind not in "fc" or (finite := np.isfinite(after)).all():
            continue
        before = old.get(name, np.zeros(()))
        was_finite, was_nan = np.isfinite(before), np.isnan(before)
        if before.shape != after.shape:
            was_finite, was_nan = np.asarray(was_finite.all()), np.asarray(was_nan.any())
        if (~finite & was_finite | np.isnan(after) & ~was_nan).any():
            names.append(name)
    return names


def _type(tensors: Tensors, name: str) -> str:
    if name not in tensors:
        return "absent"
    return TensorSpec(name, tensors[name].dtype, tensors[name].shape).type
