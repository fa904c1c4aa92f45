"""Where the tensors of a checkpoint lie.

Uploads for one plan mostly differ in their values alone. So a file is parsed once, and later
files reuse its layout if every byte outside their values and CRCs is the same.
"""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from fedbeam.checkpoints import table
from fedbeam.checkpoints.specs import RAW_DTYPES, VALUE_FIELD_NUMBERS, TensorSpec
from fedbeam.checkpoints.wire import malformed, read_fields
from fedbeam.errors import CheckpointError
from fedbeam.protos import tensors_pb2 as pb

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
