"""Reads checkpoints that nobody vouches for. Whatever the bytes, it raises only CheckpointError."""

import itertools
import operator
from collections.abc import Callable, Iterable

import numpy as np

from fedbeam.checkpoints import envelopes, table
from fedbeam.checkpoints.layout import Layout, Piece, StoredTensor
from fedbeam.checkpoints.specs import RAW_DTYPES, VALUE_FIELD_NUMBERS, TensorSpec
from fedbeam.checkpoints.wire import Buffer, malformed, read_fields, read_varint, read_varints
from fedbeam.errors import CheckpointError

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
        envelopes.require_table(data)
        try:
            blocks = table.find_blocks(data)
            if table.is_compressed(data, blocks):
                data = memoryview(table.decompress(data, blocks, self._limit))
                blocks = table.find_blocks(data)
            layout = Layout(data, blocks)
        except CheckpointError as error:
            raise envelopes.explain(data, error) from None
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
        box = (*piece.box, ...)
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
    except CheckpointError:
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
