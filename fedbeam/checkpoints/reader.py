"""Reads untrusted checkpoints. Whatever the bytes, it raises only DataError.

Uploads for one plan mostly differ in their values alone. So a file is parsed once, into a layout,
and later files reuse that layout if every byte outside their values and CRCs is the same.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from fedbeam.checkpoints import table
from fedbeam.checkpoints.table import malformed, read_fields, read_varint, read_varints
from fedbeam.checkpoints.tensors import RAW_DTYPES, VALUE_FIELD_NUMBERS, TensorSpec
from fedbeam.compression import GZIP_MAGIC, NO_LIMIT, Buffer, gunzip
from fedbeam.errors import CheckpointError, DataError
from fedbeam.protos import tensors_pb2 as pb

_MAX_KEPT_LAYOUTS = 32
_KEPT_BYTES_PER_TENSOR = 1024
_MAX_NAME_LENGTH = 1000
_MAX_RANK = 32  # NumPy's limit.
# Parsed, a table of contents takes many times its size. This is enough for some 200,000 tensors.
_MAX_CONTENTS_BYTES = 16 << 20
_MAX_APPENDED_TENSORS = 200_000
_TOO_MANY = "too large: the checkpoint lists too many tensors"


class Checkpoint:
    """A checkpoint whose CRCs hold. Its float tensors are views of the bytes it was read from."""

    def __init__(self, data: memoryview, layout: Layout, checksum: int) -> None:
        self._data, self.layout, self.checksum = data, layout, checksum
        self.specs = layout.specs
        self._vectors: dict[tuple[str, ...], np.ndarray] = {}

    def tensor(self, name: str) -> np.ndarray:
        return _assemble(self._data, self.layout.tensors[name])

    def flat(self, names: tuple[str, ...]) -> np.ndarray:
        """Returns tensors of one dtype, end to end in one vector."""
        vector = self._vectors.get(names)
        if vector is None:
            gathers = self.layout.gathers
            if names not in gathers:
                gathers[names] = _gather([self.layout.tensors[name] for name in names])
            vector = self._vectors[names] = gathers[names](self._data)
        return vector


class CheckpointReader:
    """Opens checkpoints that should hold about `tensors` tensors. Reuse one, on one thread."""

    def __init__(self, tensors: int = 0) -> None:
        # Layouts with far more tensors than expected are not kept, or uploads could fill memory.
        self._largest_kept = _KEPT_BYTES_PER_TENSOR * (tensors + 16)
        self._kept: dict[int, list[Layout]] = {}

    def open(self, content: Buffer, limit: int = NO_LIMIT) -> Checkpoint:
        """Checks a file that is not gzipped. Its Snappy blocks may expand to `limit` bytes."""
        data = memoryview(content)
        layout = self.known_layout(data)
        if layout is None:
            data, layout = _read_layout(data, limit)
            self.keep(layout)
        return Checkpoint(data, layout, layout.verify(data))

    def known_layout(self, data: memoryview) -> Layout | None:
        """Returns the layout of an earlier file that differs from this one in its values alone."""
        for layout in self._kept.get(len(data), ()):
            if layout.fits(data):
                return layout
        return None

    def keep(self, layout: Layout) -> None:
        if layout.non_value_size <= self._largest_kept:
            if sum(map(len, self._kept.values())) == _MAX_KEPT_LAYOUTS:
                self._kept.clear()
            self._kept.setdefault(layout.size, []).append(layout)


def decode(data: Buffer) -> dict[str, np.ndarray]:
    """Returns every tensor of a checkpoint, plain or gzipped. Float tensors are views of `data`.

    Raises:
        DataError: The bytes are no sound checkpoint.
    """
    checkpoint = CheckpointReader().open(gunzip(data) if data[:2] == GZIP_MAGIC else data)
    return {name: checkpoint.tensor(name) for name in checkpoint.specs}


def _read_layout(data: memoryview, limit: int) -> tuple[memoryview, Layout]:
    """Returns the file with its blocks uncompressed, and its layout."""
    if len(data) < table.FOOTER_BYTES or not table.is_checkpoint(data):
        if re.search(re.escape(table.MAGIC), data):
            raise CheckpointError("other data follows the checkpoint's end, or it is truncated")
        raise CheckpointError(
            "not a checkpoint in TensorFlow's single-file format nor safetensors, or truncated"
        )
    try:
        tables = _find_blocks(data)
        if any(table.is_compressed(data, blocks) for blocks in tables):
            plain = []
            for blocks in tables:
                plain.append(table.decompress(data, blocks, limit))
                limit -= len(plain[-1])
            data = memoryview(table.append_tables(plain) if plain[1:] else plain[0])
            tables = _find_blocks(data)
        return data, Layout(data, tables)
    except CheckpointError as error:
        raise _explain(data, error) from None


def _find_blocks(data: memoryview) -> list[list[table.Block]]:
    """Returns the data blocks of each of the file's tables."""
    return [
        [
            table.Block(span.start + block.start, span.start + block.stop)
            for block in table.find_blocks(data[span])
        ]
        for span in table.find_tables(data)
    ]


def _gather(tensors: list[StoredTensor]) -> Callable[[memoryview], np.ndarray]:
    """Returns a fast function that joins these tensors, for any file of their layout."""
    dtype = tensors[0].spec.dtype
    spans = [piece.span for tensor in tensors for piece in tensor.pieces]
    whole = all(len(tensor.pieces) == 1 for tensor in tensors)
    if whole and dtype in RAW_DTYPES:
        pick = operator.itemgetter(*spans)
        if len(spans) == 1:
            return lambda data: np.frombuffer(pick(data), dtype)
        return lambda data: np.frombuffer(b"".join(pick(data)), dtype)
    if whole and dtype.kind in "iu" and all(tensor.spec.size == 1 for tensor in tensors):
        scalars = [(t.spec.name, span) for t, span in zip(tensors, spans, strict=True)]
        return lambda data: np.array(
            [_read_scalar(data, name, span) for name, span in scalars], np.uint64
        ).astype(dtype)
    return lambda data: np.concatenate([_assemble(data, tensor).ravel() for tensor in tensors])


def _read_scalar(data: memoryview, name: str, span: slice) -> int:
    value, stop = read_varint(data, span.start, span.stop)
    if stop != span.stop:
        raise malformed(f"the values of {name} do not fill its shape")
    return value


def _assemble(data: memoryview, tensor: StoredTensor) -> np.ndarray:
    spec = tensor.spec
    if len(tensor.pieces) == 1:
        return _read_piece(data, spec, tensor.pieces[0]).reshape(tensor.shape)
    values, filled = np.empty(tensor.shape, spec.dtype), np.zeros(tensor.shape, bool)
    for piece in tensor.pieces:
        box: tuple = (*piece.box, ...)
        values[box] = _read_piece(data, spec, piece).reshape(filled[box].shape)
        filled[box] = True
    if not filled.all():
        raise malformed(f"the slices of {spec.name} overlap")
    return values


def _read_piece(data: memoryview, spec: TensorSpec, piece: Piece) -> np.ndarray:
    if spec.dtype in RAW_DTYPES:
        return np.frombuffer(data[piece.span], spec.dtype)
    try:
        if spec.dtype.kind == "O":
            return _read_strings(data, spec, piece)
        if spec.dtype.kind == "f":  # A float16 is stored as its 16 bits, in a varint.
            return read_varints(data[piece.span], piece.count, np.dtype("u2")).view(spec.dtype)
        if piece.count == 1:
            return np.array([_read_scalar(data, spec.name, piece.span)], "u8").astype(spec.dtype)
        return read_varints(data[piece.span], piece.count, spec.dtype)
    except DataError:
        raise malformed(f"the values of {spec.name} do not fill its shape") from None


def _read_strings(data: memoryview, spec: TensorSpec, piece: Piece) -> np.ndarray:
    strings = (
        bytes(data[start:stop])
        for number, start, stop in read_fields(data, piece.span.start, piece.span.stop)
        if number == VALUE_FIELD_NUMBERS[spec.dtype]
    )
    values = np.fromiter(itertools.islice(strings, piece.count + 1), object)
    if len(values) != piece.count:
        raise malformed("wrong number of strings")
    return values


@dataclasses.dataclass(frozen=True)
class Piece:
    """The values of one box of a tensor. Only a partitioned tensor has several."""

    box: tuple[slice, ...]
    count: int
    span: slice


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor, and where its values lie."""

    spec: TensorSpec
    shape: tuple[int, ...]
    pieces: list[Piece]


class Layout:
    """Where the tensors and the CRCs of a checkpoint lie."""

    def __init__(self, data: memoryview, tables: Sequence[Sequence[table.Block]]) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        try:
            for blocks in tables:
                chunk = _parse(data, blocks)
                if twice := [name for name in chunk if name in self.tensors]:
                    raise malformed(f"{twice[0]} is in two of its appended chunks")
                self.tensors |= chunk
                if len(tables) > 1 and len(self.tensors) > _MAX_APPENDED_TENSORS:
                    raise CheckpointError(_TOO_MANY)
        except (DecodeError, UnicodeDecodeError):
            raise malformed("a tensor's description cannot be read") from None
        self.size = len(data)
        self.specs = {name: tensor.spec for name, tensor in self.tensors.items()}
        self.checked = [slice(block.start, block.stop + 1) for each in tables for block in each]
        """What each block's CRC covers."""
        self.gathers: dict[tuple[str, ...], Callable[[memoryview], Any]] = {}
        """For each group of names that has been asked for, the function that joins its tensors."""
        crcs = [slice(block.stop, block.stop + 4) for block in self.checked]
        values = [piece.span for tensor in self.tensors.values() for piece in tensor.pieces]
        self._crcs = _struct_for(crcs, "{}x I")
        self._non_values = _struct_for(_gaps([*crcs, *values], len(data)), "{}x {}s")
        self._non_value_bytes = self._non_values.unpack_from(data)
        self.non_value_size = sum(map(len, self._non_value_bytes))

    def fits(self, data: memoryview) -> bool:
        """Whether a file of the same length has this layout too."""
        return self._non_values.unpack_from(data) == self._non_value_bytes

    def verify(self, data: memoryview, crcs: Sequence[int] = ()) -> int:
        """Checks every block's CRC, and returns a checksum of them all.

        If `data` lacks the values of streamed tensors, `crcs` has each block's CRC as it was read.
        """
        crcs = crcs or [table.crc32c(data[block]) for block in self.checked]
        checksum = 0
        for block, crc, stored in zip(
            self.checked, crcs, self._crcs.unpack_from(data), strict=True
        ):
            if table.mask(crc) != stored:
                raise CheckpointError(f"damaged checkpoint: {self._describe(block)} fails its CRC")
            checksum = (checksum * 0x01000193 + stored) & 0xFFFFFFFF
        return checksum

    def _describe(self, block: slice) -> str:
        names = [
            name
            for name, tensor in self.tensors.items()
            if any(block.start <= piece.span.start < block.stop for piece in tensor.pieces)
        ]
        more = f" and {len(names) - 12} more" if len(names) > 12 else ""
        return f"the block with {', '.join(names[:12]) or 'no values'}{more}"


def _parse(data: memoryview, blocks: Sequence[table.Block]) -> dict[str, StoredTensor]:
    """Returns a table's tensors. Its first entry lists them, and each other holds one's values."""
    entries = (entry for block in blocks for entry in table.read_values(data, block))
    contents = _find(data, slice(*next(entries, (0, 0))), 1)
    if len(data[contents]) > _MAX_CONTENTS_BYTES:
        raise CheckpointError(_TOO_MANY)
    tensors = {}
    for tensor in pb.SavedTensorSliceMeta.FromString(bytes(data[contents])).tensor:
        if len(tensor.name) > _MAX_NAME_LENGTH:  # Reasons for rejection quote names.
            raise malformed(f"a tensor's name is longer than {_MAX_NAME_LENGTH} characters")
        spec = TensorSpec.from_proto(tensor.name, tensor.type, tensor.shape)
        shape = spec.known_shape
        if spec.name in tensors:
            raise malformed(f"{spec.name} is listed twice")
        # NumPy refuses huge dimensions even beside a zero.
        if shape is None or len(shape) > _MAX_RANK or math.prod(filter(None, shape)) >> 48:
            raise malformed(f"{spec.name} has an impossible shape")
        tensors[spec.name] = StoredTensor(spec, shape, [])
    for entry in entries:
        fields = _spans(data, _find(data, slice(*entry), 2))
        name = str(data[fields.get(1, slice(0))], "utf-8")
        if name not in tensors:
            raise malformed("it holds values of a tensor that it does not list")
        tensors[name].pieces.append(_parse_piece(data, fields, tensors[name]))
    for name, stored in tensors.items():
        if sum(piece.count for piece in stored.pieces) != stored.spec.size:
            raise malformed(f"the values of {name} do not fill its shape")
    return tensors


def _parse_piece(data: memoryview, fields: dict[int, slice], tensor: StoredTensor) -> Piece:
    spec = tensor.spec
    extents = pb.TensorSliceProto.FromString(bytes(data[fields.get(2, slice(0))][:1024])).extent
    box = tuple(
        slice(extent.start, extent.start + extent.length if extent.HasField("length") else size)
        for extent, size in zip(extents, tensor.shape, strict=False)
    )
    if len(extents) != len(tensor.shape) or not all(
        0 <= axis.start <= axis.stop <= size for axis, size in zip(box, tensor.shape, strict=True)
    ):
        raise malformed(f"a slice of {spec.name} lies outside its shape")
    count = math.prod(axis.stop - axis.start for axis in box)
    span = fields.get(3, slice(0, 0))
    if spec.dtype.kind != "O":
        span = _find(data, span, VALUE_FIELD_NUMBERS[spec.dtype])
    size = span.stop - span.start
    if size != count * spec.dtype.itemsize if spec.dtype in RAW_DTYPES else size < count:
        raise malformed(f"the values of {spec.name} do not fill its shape")
    return Piece(box, count, span)


def _spans(data: memoryview, message: slice) -> dict[int, slice]:
    spans = {}
    for number, start, stop in read_fields(data, message.start, message.stop):
        if number in spans or number > 32:
            raise malformed("a message has an unexpected field")
        spans[number] = slice(start, stop)
    return spans


def _find(data: memoryview, message: slice, number: int) -> slice:
    """Returns where a field's content lies. Protobuf leaves out a field that is empty."""
    return _spans(data, message).get(number, slice(0, 0))


def _gaps(spans: Iterable[slice], size: int) -> Iterator[slice]:
    at = 0
    for span in sorted(spans, key=lambda span: (span.start, span.stop)):
        yield slice(at, span.start)
        at = span.stop
    yield slice(at, size)


def _struct_for(spans: Iterable[slice], template: str) -> struct.Struct:
    """Returns a struct that picks the spans out of a file in one call."""
    formats, at = ["<"], 0
    for span in spans:
        formats.append(template.format(span.start - at, span.stop - span.start))
        at = span.stop
    return struct.Struct(" ".join(formats))


def _explain(data: memoryview, error: CheckpointError) -> CheckpointError:
    """Returns the error, or a better one if the data has another format that ends like ours."""
    is_plain = data[-len(table.MAGIC) :] == table.MAGIC
    if is_plain and re.search(re.escape(table.MAGIC), data[: -table.FOOTER_BYTES]):
        return CheckpointError("several checkpoints, joined without the offsets of AppendSlices")
    # A bundle's first entry has an empty key, and starts with its number of shards.
    if data[:2] == b"\0\0" and data[3:4] == b"\x08":
        return CheckpointError("the index of a TensorFlow bundle, not a single-file checkpoint")
    return error
