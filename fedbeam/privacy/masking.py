"""The vectors of secure aggregation: how they are packed, and the masks that hide them."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedbeam.compression import Buffer

LARGEST_MODULUS = 1 << 62

_TILE_BYTES = 96 << 10  # A tile and its sums stay in the processor's cache.
_ZEROS = memoryview(bytes(_TILE_BYTES))
_WORD = 8
_BYTES_IN_UINT16 = 257  # So many bytes can be added up in a uint16.


@dataclasses.dataclass(frozen=True)
class Vector:
    """A flattened tensor that is summed modulo `modulus`. Its values are held as uint64."""

    name: str
    length: int
    modulus: int

    @property
    def bits(self) -> int:
        return (self.modulus - 1).bit_length()

    @property
    def sample_bytes(self) -> int:
        return -(-self.bits // 8)

    @property
    def packed_bytes(self) -> int:
        return -(-self.length * self.bits // 8)

    @property
    def is_power_of_two(self) -> bool:
        return self.modulus == 1 << self.bits

    def pack(self, values: np.ndarray) -> bytes:
        """Returns values below the modulus as one little-endian string of bits."""
        # Eight values fill whole bytes, so each place among the eight is one strided operation.
        rows, stride = -(-self.length // 8), self.bits + _WORD + 1
        padded = np.zeros(8 * rows, np.uint64)
        padded[: self.length] = values
        packed = np.zeros((rows, stride), np.uint8)
        for place, start, shift in self._places():
            words = np.ndarray(rows, "<u8", packed, start, stride)
            words |= padded[place::8] << np.uint64(shift)
            if shift + self.bits > 64:
                packed[:, start + _WORD] = padded[place::8] >> np.uint64(64 - shift)
        return packed[:, : self.bits].tobytes()[: self.packed_bytes]

    def unpack(self, packed: Buffer) -> np.ndarray:
        """Returns the values in `packed_bytes` bytes, reduced by the modulus."""
        rows = -(-self.length // 8)
        padded = np.zeros(rows * self.bits + _WORD + 1, np.uint8)
        padded[: self.packed_bytes] = np.frombuffer(packed, np.uint8)
        values = np.empty(8 * rows, np.uint64)
        for place, start, shift in self._places():
            words = np.ndarray(rows, "<u8", padded, start, self.bits)
            np.right_shift(words, np.uint64(shift), out=values[place::8])
            if shift + self.bits > 64:
                high = padded[start + _WORD :: self.bits][:rows].astype(np.uint64)
                values[place::8] |= high << np.uint64(64 - shift)
        values &= np.uint64((1 << self.bits) - 1)
        return values[: self.length] if self.is_power_of_two else self.reduce(values[: self.length])

    def reduce(self, values: np.ndarray) -> np.ndarray:
        """Reduces values by the modulus in place, and returns them."""
        modulus = np.uint64(self.modulus)
        if self.is_power_of_two:
            values &= np.uint64(self.modulus - 1)
        else:
            values -= values // modulus * modulus  # NumPy divides by a scalar faster than % does.
        return values

    def add_masks(
        self, values: np.ndarray, session: bytes, add: Sequence[bytes], subtract: Sequence[bytes]
    ) -> np.ndarray:
        """Returns the values, plus the masks of the keys `add`, minus those of `subtract`."""
        sum_masks = _sum_whole_streams if self.is_power_of_two else _sum_sampled_streams
        total = values.astype(np.uint64) + np.uint64(self.modulus)
        total += sum_masks(self, [_Stream(self, session, key) for key in add])
        total -= sum_masks(self, [_Stream(self, session, key) for key in subtract])
        return self.reduce(total)

    def _places(self) -> Iterator[tuple[int, int, int]]:
        """Yields each of eight values' place, its first byte, and its first bit within that."""
        return ((place, *divmod(place * self.bits, 8)) for place in range(8))


class _Stream:
    """The random bytes that one key's mask for one vector is cut from."""

    def __init__(self, vector: Vector, session: bytes, key: bytes) -> None:
        info = session + be32(vector.bits) + be32(vector.length) + vector.name.encode()
        seed = hashlib.sha256(be32(vector.bits) + key + b"\x02" + be32(len(info)) + info).digest()
        self._cipher = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()

    def read_into(self, tile: np.ndarray, size: int) -> None:
        self._cipher.update_into(_ZEROS[:size], tile.data)


def be32(number: int) -> bytes:
    return number.to_bytes(4, "big")


def _new_tile() -> np.ndarray:
    return np.zeros(_TILE_BYTES + 2 * 16, np.uint8)  # The cipher wants a block to spare.


def _sum_whole_streams(vector: Vector, streams: Sequence[_Stream]) -> np.ndarray:
    """Returns the sum of masks whose modulus is a power of two, so that no sample is discarded.

    The streams are added byte by byte, and only the sums are put together as numbers.
    """
    total, width, tile = np.zeros(vector.length, np.uint64), vector.sample_bytes, _new_tile()
    for start in range(0, vector.length, _TILE_BYTES // width):
        part = total[start : start + _TILE_BYTES // width]
        drawn = tile[: len(part) * width]
        for first in range(0, len(streams), _BYTES_IN_UINT16):
            sums = np.zeros(len(drawn), np.uint16)
            for stream in streams[first : first + _BYTES_IN_UINT16]:
                stream.read_into(tile, len(drawn))
                sums += drawn
            for place in range(width):
                part += sums[place::width].astype(np.uint64) << np.uint64(8 * (width - 1 - place))
    return vector.reduce(total)


def _sum_sampled_streams(vector: Vector, streams: Sequence[_Stream]) -> np.ndarray:
    """Returns the sum of masks for any other modulus, which discard low samples to be uniform."""
    total, width, tile = np.zeros(vector.length, np.uint64), vector.sample_bytes, _new_tile()
    # A sample is read as the first bytes of the smallest word that holds it.
    word = np.dtype(f"u{1 << (width - 1).bit_length()}")
    spare, low_bits = word.type(8 * (word.itemsize - width)), word.type((1 << vector.bits) - 1)
    lowest = word.type((1 << vector.bits) - vector.modulus)
    room = (1 << (64 - vector.bits)) - 1  # So many samples can be added before a reduction.
    for count, stream in enumerate(streams, 1):
        filled = 0
        while filled < vector.length:
            wanted = min(_TILE_BYTES // word.itemsize, 2 * (vector.length - filled) + 16)
            stream.read_into(tile, wanted * width)
            samples = np.ndarray(wanted, word.newbyteorder(">"), tile, 0, width).astype(word)
            if spare:
                samples >>= spare
            samples &= low_bits
            # Indexing with booleans would branch on every sample.
            kept = samples.take((samples >= lowest).nonzero()[0][: vector.length - filled])
            part, filled = total[filled : filled + len(kept)], filled + len(kept)
            part += kept
            if count % room == 0:
                vector.reduce(part)
    return vector.reduce(total)
