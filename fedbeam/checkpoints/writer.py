"""Writes checkpoints that TensorFlow's restore ops read."""

import numpy as np

from fedbeam.checkpoints import table
from fedbeam.checkpoints.table import field, varints
from fedbeam.checkpoints.tensors import DTYPE_NUMBERS, RAW_DTYPES, VALUE_FIELD_NUMBERS, Tensors
from fedbeam.compression import Buffer
from fedbeam.errors import CheckpointError
from fedbeam.protos import tensors_pb2 as pb

MAX_TENSOR_BYTES = (1 << 31) - 1
_FORMAT_VERSION = 1


def encode(tensors: Tensors) -> bytes:
    """Makes a checkpoint. The same tensors give the same bytes, in whatever order they come."""
    contents = pb.SavedTensorSliceMeta(versions={"producer": _FORMAT_VERSION})
    entries: list[table.Entry] = []
    for name in sorted(tensors):
        tensor = np.asarray(tensors[name])
        if tensor.dtype.kind in "SU":
            tensor = np.asarray(tensors[name], object)
        if tensor.dtype not in DTYPE_NUMBERS:
            raise CheckpointError(f"{name} is {tensor.dtype}, which checkpoints cannot hold.")
        whole = pb.TensorSliceProto(extent=[{}] * tensor.ndim)
        shape = {"dim": [{"size": size} for size in tensor.shape]}
        contents.tensor.add(name=name, shape=shape, type=DTYPE_NUMBERS[tensor.dtype], slice=[whole])
        values = _encode_values(tensor.ravel())
        if sum(map(len, values)) > MAX_TENSOR_BYTES:
            raise CheckpointError(f"{name} takes more than 2 GiB. Split it into smaller tensors.")
        piece = [*field(1, name.encode()), *field(2, whole.SerializeToString()), *field(3, *values)]
        entries.append((_key(name, tensor.ndim), field(2, *piece)))
    entries.sort(key=lambda entry: entry[0])
    return table.write([(b"", field(1, contents.SerializeToString())), *entries])


def _encode_values(values: np.ndarray) -> list[Buffer]:
    number = VALUE_FIELD_NUMBERS[values.dtype]
    if values.dtype.kind == "O":
        strings = (value.encode() if isinstance(value, str) else value for value in values)
        return [b"".join(part for string in strings for part in field(number, string))]
    if not values.size:
        return []
    if values.dtype in RAW_DTYPES:
        return field(number, values.view(np.uint8).data)
    return field(number, varints(values.view(np.uint16) if values.dtype.kind == "f" else values))


def _key(name: str, rank: int) -> bytes:
    """TensorFlow's order-preserving code for: 0, the name, the rank, and (0, -1) for each axis."""
    escaped = name.encode().replace(b"\0", b"\0\xff")
    return b"\0" + escaped + b"\0\1" + (bytes([1, rank]) if rank else b"\0") + b"\x80\x7f" * rank
