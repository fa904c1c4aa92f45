"""Reads checkpoints that nobody vouches for. Whatever the bytes, it raises only CheckpointError."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from fedbeam import compression as envelopes
from fedbeam.checkpoints import table
from fedbeam.checkpoints.table import malformed, read_fields, read_varint, read_varints
from fedbeam.checkpoints.tensors import RAW_DTYPES, VALUE_FIELD_NUMBERS, TensorSpec
from fedbeam.compression import Buffer
from fedbeam.errors import CheckpointError, DataError
from fedbeam.protos import tensors_pb2 as pb

_MAX_KEPT_LAYOUTS = 32
_KEPT_BYTES_PER_TENSOR = 1024


class Checkpoint:
    """A checkpoint whose CRCs hold. Its float tensors are views of the bytes it was read from."""

    def __init__(self, data: memoryview, layout: Layout, checksum: int) -> None:
        self._data, self._layout = data, layout
        self.checksum = checksum

    @property
    def specs(self) -> dict[str, TensorSpec]:
        return self._layout.specs

    def tensor(self, name: str) -> np.ndarray:
        return _assemble(self._data, self._layout.tensors[name])

    def flat(self, names: tuple[str, ...]) -> np.ndarray:
        """Tensors of one dtype, end to end in one vector."""
        layout = self._layout
        if (gather := layout.gathers.get(names)) is None:
            gather = layout.gathers[names] = _gather([layout.tensors[name] for name in names])
        return gather(self._data)


class CheckpointReader:
    """Opens files, plain or gzipped, that must hold the given tensors. Keep one for many files."""

    def __init__(self, required: Iterable[TensorSpec] = (), limit: int = envelopes.NO_LIMIT):
        self._required, self._limit = tuple(required), limit
        self._kept: dict[int, list[Layout]] = {}
        self._kept_count = 0

    def open(self, stored: Buffer) -> Checkpoint:
        if len(stored) > self._limit:
            raise CheckpointError(f"too large: the file has more than {self._limit:,} bytes")
        plain = envelopes.gunzip(stored, self._limit)
        data = memoryview(plain)
        layout = self.known_layout(data)
        checkpoint = Checkpoint(data, layout, layout.verify(data)) if layout else self._parse(data)
        if plain is not stored:
            checkpoint.checksum = table.crc32c(stored)
        return checkpoint

    def known_layout(self, data: memoryview) -> Layout | None:
        """That of a file which was opened before, and differs from this one in its values alone."""
        for layout in self._kept.get(len(data), ()):
            if layout.fits(data):
                return layout
        return None

    def _parse(self, data: memoryview) -> Checkpoint:
        require_table(data)
        try:
            blocks = table.find_blocks(data)
            if table.is_compressed(data, blocks):
                data = memoryview(table.decompress(data, blocks, self._limit))
                blocks = table.find_blocks(data)
            layout = Layout(data, blocks)
        except CheckpointError as error:
            raise explain(data, error) from None
        checkpoint = Checkpoint(data, layout, layout.verify(data))
        for spec in self._required:
            if (found := layout.specs.get(spec.name)) is None:
                raise CheckpointError(f"{spec.name} is missing")
            if not spec.admits(found):
                raise CheckpointError(f"{spec.name} is {found.type}; the plan needs {spec.type}")
        # Whoever adds thousands of tensors of their own does not get to fill our memory.
        if layout.frame_size > _KEPT_BYTES_PER_TENSOR * (len(self._required) + 16):
            return checkpoint
        if self._kept_count == _MAX_KEPT_LAYOUTS:
            self._kept, self._kept_count = {}, 0
        self._kept.setdefault(len(data), []).append(layout)
        self._kept_count += 1
        return checkpoint


def decode(data: Buffer) -> dict[str, np.ndarray]:
    """Every tensor of a checkpoint, plain or gzipped. Float tensors are views of `data`."""
    checkpoint = CheckpointReader().open(data)
    return {name: checkpoint.tensor(name) for name in checkpoint.specs}


def _gather(tensors: list[StoredTensor]) -> Callable[[memoryview], np.ndarray]:
    """Picks the fastest way to join these tensors, once for all files of a layout."""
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
        if spec.dtype.kind == "f":  # A float16 is stored as the number that its bits spell.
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


_MAX_NAME_LENGTH = 1000
_MAX_RANK = 32  # NumPy's limit.
# Parsed, a table of contents takes many times its size. This one holds some 200,000 tensors.
_MAX_CONTENTS_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Piece:
    """The values of one box of a tensor. Only a partitioned tensor has several."""

    box: tuple[slice, ...]
    count: int
    span: slice


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    spec: TensorSpec
    shape: tuple[int, ...]
    pieces: list[Piece]


class Layout:
    def __init__(self, data: memoryview, blocks: Sequence[table.Block]) -> None:
        try:
            self.tensors = _parse(data, blocks)
        except (DecodeError, UnicodeDecodeError):
            raise malformed("a tensor's description cannot be read") from None
        self.size = len(data)
        self.checked = [slice(block.start, block.stop + 1) for block in blocks]
        """What each block's CRC covers."""
        self.gathers: dict[tuple[str, ...], Callable[[memoryview], Any]] = {}
        """The reader's ways to join tensors, which hold for every file of this layout."""
        crcs = [slice(block.stop, block.stop + 4) for block in self.checked]
        values = [piece.span for tensor in self.tensors.values() for piece in tensor.pieces]
        self._crcs = _picker(crcs, "{}x I")
        self._frame = _picker(_rest([*crcs, *values], len(data)), "{}x {}s")
        self._frame_bytes = self._frame.unpack_from(data)
        self.frame_size = sum(map(len, self._frame_bytes))

    def fits(self, data: memoryview) -> bool:
        """Whether a file of the same length has this layout too."""
        return self._frame.unpack_from(data) == self._frame_bytes

    def verify(self, data: memoryview, crcs: Sequence[int] = ()) -> int:
        """Checks every block's CRC, and returns a checksum of them all.

        `crcs` are those of the blocks as they were read, where `data` lacks some of their bytes.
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

    @functools.cached_property
    def specs(self) -> dict[str, TensorSpec]:
        return {name: tensor.spec for name, tensor in self.tensors.items()}

    def _describe(self, block: slice) -> str:
        names = [
            name
            for name, tensor in self.tensors.items()
            if any(block.start <= piece.span.start < block.stop for piece in tensor.pieces)
        ]
        more = f" and {len(names) - 12} more" if len(names) > 12 else ""
        return f"the block with {', '.join(names[:12]) or 'no values'}{more}"


def _parse(data: memoryview, blocks: Sequence[table.Block]) -> dict[str, StoredTensor]:
    entries = (entry for block in blocks for entry in table.read_values(data, block))
    contents = _find(data, slice(*next(entries, (0, 0))), 1)
    if len(data[contents]) > _MAX_CONTENTS_BYTES:
        raise CheckpointError("too large: the checkpoint lists too many tensors")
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
    """A field's content. Protobuf leaves out a field that is empty."""
    return _spans(data, message).get(number, slice(0, 0))


def _rest(spans: Iterable[slice], size: int) -> Iterator[slice]:
    at = 0
    for span in sorted(spans, key=lambda span: (span.start, span.stop)):
        yield slice(at, span.start)
        at = span.stop
    yield slice(at, size)


def _picker(spans: Iterable[slice], template: str) -> struct.Struct:
    """A struct that picks the spans out of a file in one call."""
    formats, at = ["<"], 0
    for span in spans:
        formats.append(template.format(span.start - at, span.stop - span.start))
        at = span.stop
    return struct.Struct(" ".join(formats))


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
