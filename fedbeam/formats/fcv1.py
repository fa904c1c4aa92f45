"""FCv1, the format of analytics reports. Whatever the bytes, reading raises only DataError.

A file is `FCv1`, records of a name and a tensor message, and four zero bytes. No reason for a
rejection quotes the file, because reasons are shown to people who may not see a client's data.
"""

import dataclasses
import functools
import io
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.checkpoints.table import (
    MAX_VARINT_BYTES,
    crc32c,
    field,
    read_varint,
    read_varints,
    varint,
    varints,
)
from fedbeam.compression import Buffer
from fedbeam.errors import CheckpointError, DataError

MAGIC, END = b"FCv1", bytes(4)
STRING = np.dtype(object)
DTYPES = {
    number: np.dtype(name)
    for number, name in {1: "f4", 2: "f8", 3: "i4", 7: "O", 9: "i8", 23: "u8"}.items()
}
_DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}

_DTYPE_TAG, _SHAPE_TAG, _CONTENT_TAG, _SIZE_TAG, _SIZES_TAG = 0x08, 0x12, 0x22, 0x08, 0x0A
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_RECORDS, _MAX_FIELDS, _MAX_RANK = 20_000, 1 << 20, 32
_MAX_LENGTH_STEPS = 500
_MAX_CACHED, _MAX_CACHED_BYTES, _MAX_CACHED_RECORDS = 1 << 12, 256, 256
_MAX_USUAL_SHAPE_BYTES = 32
_COPIED_BYTES = 1 << 20

Content = tuple[Buffer, Buffer]
"""A tensor as it is stored: the strings' lengths as varints, which numbers lack, and the values."""


class Report:
    """Tensors in the form that FCv1 stores them in, which is quick to concatenate."""

    __slots__ = ("checksum", "contents", "longest", "specs")

    def __init__(
        self,
        specs: Mapping[str, TensorSpec],
        contents: Mapping[str, Content],
        longest: Mapping[str, int],
        checksum: int = 0,
    ) -> None:
        self.specs, self.contents, self.checksum = specs, contents, checksum
        self.longest = longest
        """The length of a tensor's longest string, wherever that is over 127 bytes."""

    @classmethod
    def of(cls, tensors: Tensors, checksum: int = 0) -> "Report":
        specs = {name: TensorSpec(name, each.dtype, each.shape) for name, each in tensors.items()}
        return cls.from_contents(
            specs, {name: content_of(tensors[name]) for name in specs}, checksum
        )

    @classmethod
    def from_contents(
        cls, specs: Mapping[str, TensorSpec], contents: Mapping[str, Content], checksum: int = 0
    ) -> "Report":
        longest = {
            name: int(read_lengths(lengths).max())
            for name, (lengths, _) in contents.items()
            if not bytes(lengths).isascii()
        }
        return cls(specs, contents, longest, checksum)

    def tensor(self, name: str) -> np.ndarray:
        return self.flat((name,)).reshape(self.specs[name].known_shape or ())

    def flat(self, names: tuple[str, ...]) -> np.ndarray:
        """Returns tensors of one dtype, end to end in one vector."""
        if len(names) > 1:
            return np.concatenate([self.flat((name,)) for name in names])
        dtype, (lengths, values) = self.specs[names[0]].dtype, self.contents[names[0]]
        if not dtype.hasobject:
            return np.frombuffer(values, dtype)
        text, sizes = bytes(values), read_lengths(lengths).tolist()
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return np.fromiter((text[start:stop] for start, stop in spans), object, len(sizes))

    def records(self, names: Iterable[str]) -> list[Buffer]:
        """Returns the records of some of its tensors, for `join`."""
        return [part for name in names for part in record(self.specs[name], self.contents[name])]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class _Form:
    """A record's name, dtype and shape. The usual ones are cached, and compared by identity."""

    spec: TensorSpec
    name: str
    strings: int
    """The number of strings in it, which is 0 for numbers."""
    size: int | None
    """The size of its content in bytes, which is unknown for strings."""

    @classmethod
    def of(cls, name: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> "_Form":
        spec, count = (
            TensorSpec(name.decode(errors="surrogateescape"), dtype, shape),
            math.prod(shape),
        )
        if dtype is STRING:
            return cls(spec, spec.name, count, None)
        return cls(spec, spec.name, 0, count * dtype.itemsize)


class ReportReader:
    """Opens reports. Keep one for many files, on one thread.

    A record's header, its bytes up to the content, recurs from file to file and is parsed once.
    """

    # All readers share these caches, since one shard may have too few files to fill them.
    _headers: ClassVar[dict[bytes, tuple[_Form, int]]] = {}
    _specs: ClassVar[dict[tuple[_Form, ...], dict[str, TensorSpec]]] = {}

    def __init__(self) -> None:
        self._header_sizes = [0] * _MAX_CACHED_RECORDS
        """The size of each record's header in the last file: a guess for the next file."""
        self._fields_left = _MAX_FIELDS

    def open(self, content: Buffer) -> Report:
        """Checks every record of a file that is not gzipped. The report outlives `content`."""
        data = bytes(content)
        # Slicing bytes is faster than slicing a memoryview, but copies, so only small files do.
        view = data if len(data) < _COPIED_BYTES else memoryview(data)
        contents: dict[str, Content] = {}
        longest: dict[str, int] = {}
        forms, at, headers, sizes = [], len(MAGIC), self._headers, self._header_sizes
        self._fields_left, end = _MAX_FIELDS, len(data)
        for place in range(_MAX_RECORDS + 1):
            if at >= end:
                raise _malformed("it is truncated")
            if not data[at]:
                break
            start = at + sizes[place % _MAX_CACHED_RECORDS]
            if known := headers.get(data[at:start]):
                form, size = known
                at = stop = start + size
                if stop > end:
                    raise _malformed("it is truncated")
            elif parsed := self._parse_record(data, at, place):
                form, start, stop, at = parsed
            else:
                break
            middle, most = start + form.strings, 0
            lengths = data[start:middle]
            if middle > start:
                if lengths.isascii():
                    size = sum(lengths)
                else:
                    lengths, size, most = _long_lengths(data, start, stop, form.strings)
                    middle = start + len(lengths)
                if middle + size > stop:
                    raise _malformed("a tensor's strings overrun its content")
                stop = middle + size
            elif form.spec.dtype is STRING:
                stop = start
            if form.name not in contents:
                contents[form.name] = (lengths, view[middle:stop])
                forms.append(form)
                if most:
                    longest[form.name] = most
        else:
            raise DataError(f"too large: the report has more than {_MAX_RECORDS:,} tensors")
        specs = self._specs.get(key := tuple(forms))
        if specs is None:
            specs = {form.name: form.spec for form in forms}
            if len(forms) <= 16 and all(len(form.name) < _MAX_CACHED_BYTES for form in forms):
                _remember(self._specs, key, specs)
        return Report(specs, contents, longest, crc32c(data))

    def _parse_record(self, data: bytes, at: int, place: int) -> tuple[_Form, int, int, int] | None:
        """Returns its form, where its content starts and stops, and where the next one starts."""
        try:
            size, name_start = read_varint(data, at, len(data))
            if not size:
                return None
            name = data[name_start : name_start + size]
            size, message = read_varint(data, name_start + size, len(data))
            if (following := message + size) > len(data):
                raise _malformed("it is truncated")
            if usual := _parse_usual(name, data, message, following):
                (form, start), stop = usual, following
            else:
                dtype, shape, start, stop = self._parse_tensor(data, message, following)
                form = _Form.of(name, dtype, shape)
        except CheckpointError:
            raise _malformed("it is truncated, or a number in it does not end") from None
        if stop - start < form.strings or form.size not in (None, stop - start):
            raise _malformed("a tensor's content does not fill its shape")
        if usual:
            _remember(self._headers, data[at:start], (form, stop - start))
            self._header_sizes[place % _MAX_CACHED_RECORDS] = start - at
        return form, start, stop, following

    def _parse_tensor(
        self, data: bytes, at: int, end: int
    ) -> tuple[np.dtype, tuple[int, ...], int, int]:
        number, content = 0, (end, end)
        shape: list[int] = []
        for tag, value, stop in self._fields(data, at, end):
            if tag == _DTYPE_TAG:
                number = value
            elif tag == _CONTENT_TAG:
                content = (value, stop)
            elif tag == _SHAPE_TAG:
                shape += itertools.islice(self._sizes(data, value, stop), _MAX_RANK + 1)
                # NumPy refuses huge dimensions even beside a zero.
                if len(shape) > _MAX_RANK or math.prod(filter(None, shape)) >> 48:
                    raise _malformed("a tensor has an impossible shape")
        if number not in DTYPES:
            raise _malformed("a tensor has an unknown dtype")
        return DTYPES[number], tuple(shape), *content

    def _sizes(self, data: bytes, start: int, end: int) -> Iterator[int]:
        for tag, at, stop in self._fields(data, start, end):
            if tag == _SIZE_TAG:
                yield at
            while tag == _SIZES_TAG and at < stop:
                size, at = read_varint(data, at, stop)
                yield size

    def _fields(self, data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Yields each field's tag, its number or where its bytes start, and where it stops."""
        while at < end:
            self._fields_left -= 1
            if self._fields_left < 0:
                raise DataError(f"too large: the report has more than {_MAX_FIELDS:,} fields")
            tag, at = read_varint(data, at, end)
            if (wire := tag & 7) in _FIXED_BYTES:
                value, at = at, at + _FIXED_BYTES[wire]
            else:
                value, at = read_varint(data, at, end)
                if wire == 2:
                    value, at = at, at + value
            if at > end or tag < 8 or wire not in (0, 2, *_FIXED_BYTES):
                raise _malformed("a tensor's message cannot be read")
            yield tag, value, at


def _parse_usual(name: bytes, data: bytes, at: int, end: int) -> tuple[_Form, int] | None:
    """Returns a message's form and where its content starts, if it is as writers lay it out.

    That is the dtype, the shape, whose size is then the fourth byte, and the content.
    """
    if end - at < 4 or data[at + 3] > _MAX_USUAL_SHAPE_BYTES or len(name) > _MAX_CACHED_BYTES:
        return None
    tag = at + 4 + data[at + 3]
    if tag < end and data[tag] == _CONTENT_TAG and (form := _cached_form(name, data[at:tag])):
        size, start = read_varint(data, tag + 1, end)
        return (form, start) if start + size == end else None
    return None


@functools.lru_cache(_MAX_CACHED)
def _cached_form(name: bytes, fields: bytes) -> _Form | None:
    try:
        return _Form.of(name, *ReportReader()._parse_tensor(fields, 0, len(fields))[:2])
    except DataError:
        return None


def read_lengths(lengths: Buffer) -> np.ndarray:
    """Returns the lengths of strings, from their varints."""
    raw = np.frombuffer(lengths, np.uint8)
    count = int(np.count_nonzero(raw < 0x80))
    return raw if count == len(raw) else read_varints(raw.data, count, np.dtype("u8"))


def encode_lengths(lengths: np.ndarray) -> bytes:
    return lengths.astype(np.uint8).tobytes() if lengths.max(initial=0) < 0x80 else varints(lengths)


def content_of(tensor: np.ndarray) -> Content:
    if not tensor.dtype.hasobject:
        return b"", tensor.tobytes()
    strings = [each.encode() if isinstance(each, str) else each for each in tensor.ravel()]
    return encode_lengths(np.fromiter(map(len, strings), int, len(strings))), b"".join(strings)


def record(spec: TensorSpec, content: Sequence[Buffer]) -> list[Buffer]:
    """Returns one record, in parts so that its content is copied only once."""
    if spec.dtype not in _DTYPE_NUMBERS:
        raise DataError(f"{spec.name} is {spec.dtype}, which FCv1 cannot hold.")
    sizes = b"".join(map(varint, spec.known_shape or ()))
    message: list[Buffer] = [bytes([_DTYPE_TAG, _DTYPE_NUMBERS[spec.dtype]])]
    message += [*field(2, *(field(1, sizes) if sizes else ())), *field(4, *content)]
    name = spec.name.encode(errors="surrogateescape")
    return [varint(len(name)), name, varint(sum(map(len, message))), *message]


def join(records: Iterable[Buffer]) -> bytes:
    """Returns a file of these records. Each can be freed as soon as it is written."""
    file = io.BytesIO()
    file.writelines(itertools.chain([MAGIC], records, [END]))
    return file.getvalue()


def encode(tensors: Mapping[str, np.ndarray | Sequence]) -> bytes:
    """Returns a report of these tensors. Strings may be text or bytes.

    Raises:
        DataError: A dtype is not float32, float64, int32, int64, uint64 or string.
    """
    arrays = {name: np.asarray(each) for name, each in tensors.items()}
    for name in [name for name, each in arrays.items() if each.dtype.kind in "SU"]:
        arrays[name] = np.asarray(tensors[name], object)  # Those dtypes drop a final NUL.
    return join(Report.of(arrays).records(arrays))


def _long_lengths(data: bytes, start: int, stop: int, count: int) -> tuple[bytes, int, int]:
    """Returns the varints of `count` lengths, some over 127, with their sum and the largest."""
    raw, middle, missing = np.frombuffer(data, np.uint8), start, count
    # Take one more byte for each varint that has not ended. That ends at least a tenth of them.
    for _ in range(_MAX_LENGTH_STEPS):
        if not missing or middle + missing > min(stop, start + MAX_VARINT_BYTES * count):
            break
        middle += missing
        missing = int(np.count_nonzero(raw[middle - missing : middle] & 0x80))
    try:
        lengths = read_varints(raw[start:middle].data, count, np.dtype("u8"))
    except CheckpointError:
        raise _malformed("a tensor's strings overrun its content") from None
    most = int(lengths.max())
    return data[start:middle], int(lengths.sum()) if most < stop else most, most


def _remember(cache: dict, key: object, value: object) -> None:
    if len(cache) >= _MAX_CACHED:
        cache.clear()
    cache[key] = value


def _malformed(cause: str) -> DataError:
    return DataError(f"malformed FCv1 report: {cause}")
