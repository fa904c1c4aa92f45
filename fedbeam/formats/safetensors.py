"""The safetensors format, read in place and written without copies.

A file is the length of a JSON header, that header, and the tensors' raw bytes. The library of that
name copies every tensor out of a buffer, and cannot give NumPy bfloat16.
"""

import bisect
import json
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.checkpoints.table import crc32c
from fedbeam.checkpoints.tensors import specs_of
from fedbeam.compression import Buffer
from fedbeam.errors import DataError, TooLargeError

_NUMPY_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
_FORMAT_NAMES = {numpy_name: name for name, numpy_name in _NUMPY_NAMES.items()}
_PACKED = ("F4", "F6_E2M3", "F6_E3M2")
"""The format's other dtypes. NumPy cannot view them, since their values share bytes."""


def numpy_dtype(name: str) -> np.dtype:
    """Returns the dtype that NumPy or ml_dtypes has under this name, or raises DataError."""
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes  # It can take half a second, and most runs never need it.

    if not hasattr(ml_dtypes, name):
        raise DataError(f"the dtype {name} needs a newer version of the ml-dtypes package")
    return np.dtype(getattr(ml_dtypes, name))


class _Dtypes(dict[str, np.dtype]):
    """NumPy's dtypes by the format's names. Each is looked up when it is first needed."""

    def __missing__(self, name: str) -> np.dtype:
        return self.setdefault(name, numpy_dtype(_NUMPY_NAMES[name]))


class _DtypeNames:
    """The format's names by NumPy's dtypes."""

    def __contains__(self, dtype: np.dtype) -> bool:
        return dtype.name in _FORMAT_NAMES

    def __getitem__(self, dtype: np.dtype) -> str:
        return _FORMAT_NAMES[dtype.name]


DTYPES, DTYPE_NAMES = _Dtypes(), _DtypeNames()
METADATA = "__metadata__"

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_SPARE_HEADER_BYTES, _HEADER_BYTES_PER_TENSOR = 1 << 20, 1024
_MAX_NAME_LENGTH = 1000
_MAX_CACHED_LAYOUTS = 4

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=32)]
    data_offsets: tuple[_Count, _Count]


class Span(NamedTuple):
    """A vector's `count` values from index `start`, stored back to back at byte `offset`."""

    start: int
    count: int  # type: ignore[assignment]
    offset: int
    dtype: str

    @property
    def size(self) -> int:
        """In bytes."""
        return self.count * DTYPES[self.dtype].itemsize


class _Layout:
    """Where a file's tensors lie, counted from the end of its header."""

    def __init__(self, entries: dict[str, msgspec.Raw]) -> None:
        self.entries = entries
        self.specs: dict[str, TensorSpec] = {}
        self.offsets: dict[str, int] = {}
        self.spans: dict[tuple[str, ...], list[Span]] = {}
        extents = []
        for name, raw in entries.items():
            if len(name) > _MAX_NAME_LENGTH:  # Reasons for rejection quote names.
                raise _malformed(f"a tensor's name is longer than {_MAX_NAME_LENGTH} characters")
            entry = _decode(raw, _Entry)
            if entry.dtype in _PACKED:
                raise DataError(f"{name} is {entry.dtype}. Save it with at least 8 bits a value")
            if entry.dtype not in _NUMPY_NAMES:
                raise _malformed(f"{name} has a dtype that fedbeam does not know")
            spec = self.specs[name] = TensorSpec(name, DTYPES[entry.dtype], entry.shape)
            start, stop = entry.data_offsets
            # NumPy refuses huge dimensions even beside a zero.
            if stop - start != spec.known_bytes or math.prod(filter(None, entry.shape)) >> 48:
                raise _malformed(f"the bytes of {name} do not fill its shape")
            self.offsets[name] = start
            extents.append((start, stop))
        self.size = 0
        for start, stop in sorted(extents):
            if start != self.size:
                raise _malformed("its tensors overlap, or leave a gap")
            self.size = stop


class SafetensorsFile:
    """A file with a valid header. Its tensors are views of the bytes that it was read from."""

    def __init__(
        self, content: memoryview, size: int, layout: _Layout, metadata: dict[str, str]
    ) -> None:
        self.specs, self.metadata, self.checksum = layout.specs, metadata, 0
        self.header_size = size - layout.size
        self.values = content[self.header_size :]
        self._layout = layout

    def __len__(self) -> int:
        return self.header_size + self._layout.size

    def tensor(self, name: str) -> np.ndarray:
        spec, start = self.specs[name], self._layout.offsets[name]
        values = np.frombuffer(self.values[start : start + spec.known_bytes], spec.dtype)
        return values.reshape(spec.known_shape or ())

    def tensors(self) -> dict[str, np.ndarray]:
        return {name: self.tensor(name) for name in self.specs}

    def flat(self, names: tuple[str, ...]) -> np.ndarray:
        """Returns tensors end to end in one vector: a view, if they lie so in the file."""
        parts = [self.read(span) for span in self.spans(names)]
        if not parts:
            return np.zeros(0, self.specs[names[0]].dtype)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def spans(self, names: tuple[str, ...]) -> list[Span]:
        """Returns where in `values` the vector of these tensors lies, in as few spans as can be."""
        spans = self._layout.spans.get(names)
        if spans is None:
            spans, start, end = [], 0, -1
            for spec in (self.specs[name] for name in names if self.specs[name].size):
                span = Span(
                    start, spec.size or 0, self._layout.offsets[spec.name], DTYPE_NAMES[spec.dtype]
                )
                start += span.count
                if span.offset == end and span.dtype == spans[-1].dtype:
                    spans[-1] = spans[-1]._replace(count=spans[-1].count + span.count)
                else:
                    spans.append(span)
                end = span.offset + spec.known_bytes
            self._layout.spans[names] = spans
        return spans

    def read(self, span: Span) -> np.ndarray:
        return np.frombuffer(self.values, DTYPES[span.dtype], span.count, span.offset)


class SafetensorsReader:
    """Opens files, and reuses the layouts of the last few. Keep one for many files.

    `tensors` is about how many each should hold, which limits its header. 0 means any number.
    """

    def __init__(self, tensors: int = 0) -> None:
        expected = _SPARE_HEADER_BYTES + _HEADER_BYTES_PER_TENSOR * tensors
        self._header_limit = expected if tensors else _MAX_HEADER_BYTES
        self._layouts: list[_Layout] = []

    def open(self, content: Buffer, checksum: bool = False, size: int = 0) -> SafetensorsFile:
        """Returns the file, with its checksum if that is wanted, or raises DataError.

        With the file's `size`, the content need only be its header.
        """
        data, size = memoryview(content), size or len(content)
        length = int.from_bytes(data[:8], "little")
        if length > self._header_limit:
            raise TooLargeError(f"too large: its header has over {self._header_limit:,} bytes")
        if not is_safetensors(data) or 8 + length > len(data):
            raise _malformed("it ends within its header, or has none")
        # A copy, since what is kept of the header must outlast the file's buffer.
        entries = _decode(bytes(data[8 : 8 + length]), dict[str, msgspec.Raw])
        metadata = _decode(entries.pop(METADATA, b"null"), dict[str, str] | None) or {}
        layout = next((each for each in self._layouts if each.entries == entries), None)
        if layout is None:
            layout = _Layout(entries)
            self._layouts = [layout, *self._layouts[: _MAX_CACHED_LAYOUTS - 1]]
        if size != 8 + length + layout.size:
            is_short = size < 8 + length + layout.size
            raise _malformed("it is truncated" if is_short else "other data follows its tensors")
        file = SafetensorsFile(data, size, layout, metadata)
        file.checksum = crc32c(data) if checksum else 0
        return file


def is_safetensors(content: Buffer) -> bool:
    """Whether a file starts with a length and a brace. Text has the brace at times, but no NUL."""
    return content[8:9] == b"{" and 0 in content[4:8]


def decode(content: Buffer) -> SafetensorsFile:
    return SafetensorsReader().open(content)


def encode(tensors: Tensors, metadata: Mapping[str, str] | None = None) -> bytearray:
    """Returns a file that lists the tensors in the order given."""
    content, views = allocate(specs_of(tensors), metadata)
    for name, view in views.items():
        view[...] = tensors[name]
    return content


def allocate(
    specs: Mapping[str, TensorSpec], metadata: Mapping[str, str] | None = None
) -> tuple[bytearray, dict[str, np.ndarray]]:
    """Returns a file of zeros, and a view of each of its tensors to fill it through."""
    extents, size = {}, 0
    for name in stored_order(specs):
        extents[name] = (size, size + specs[name].known_bytes)
        size += specs[name].known_bytes
    entries: dict[str, object] = {METADATA: dict(metadata)} if metadata else {}
    for name, spec in specs.items():
        dtype = DTYPE_NAMES[spec.dtype]
        entries[name] = {"dtype": dtype, "shape": spec.shape, "data_offsets": extents[name]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    content = bytearray(8 + len(header) + size)
    content[: 8 + len(header)] = len(header).to_bytes(8, "little") + header
    return content, decode(content).tensors()


def stored_order(specs: Mapping[str, TensorSpec]) -> list[str]:
    """Returns the names widest first, to align them. The library orders floats the same way."""
    ranks = {name: rank for rank, name in enumerate(_FORMAT_NAMES)}
    return sorted(specs, key=lambda n: (-specs[n].dtype.itemsize, -ranks[specs[n].dtype.name], n))


def spans_within(spans: list[Span], start: int, stop: int) -> Iterator[Span]:
    """Yields the parts of a vector's spans that hold its values from `start` to `stop`."""
    for number in range(bisect.bisect(spans, (start, math.inf)) - 1, len(spans)):
        span = spans[number]
        if span.start >= stop:
            return
        first, last = max(start, span.start), min(stop, span.start + span.count)
        skipped = (first - span.start) * DTYPES[span.dtype].itemsize
        yield Span(first, last - first, span.offset + skipped, span.dtype)


def _decode(text: Any, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError):
        raise _malformed("its header is not the JSON that the format asks for") from None


def _malformed(cause: str) -> DataError:
    return DataError(f"malformed safetensors: {cause}")
