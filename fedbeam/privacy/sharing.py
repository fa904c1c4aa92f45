"""The keys of secure aggregation: agreement between two devices, and splitting into shares."""

import functools
import hashlib
import secrets
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from fedbeam.errors import DataError
from fedbeam.privacy.masking import be32

KEY_BYTES = 32
SHARE_BYTES = 36
SEALED_SHARES_BYTES = 104
"""The size of an encrypted pair of shares."""

_CURVE = ec.SECP256R1()
_POINT_BYTES, _NONCE_BYTES = 33, 12
_PRIME = (1 << 31) + 11
_DIGITS, _DIGIT_BITS = 9, 31


class KeyPair:
    """A P-256 key pair: a fresh one, or that of a private key. A bad key raises DataError."""

    def __init__(self, private: bytes | None = None) -> None:
        if private is None:
            self._key = ec.generate_private_key(_CURVE)
        else:
            try:
                self._key = ec.derive_private_key(int.from_bytes(private, "big"), _CURVE)
            except ValueError:
                raise DataError("a private key is out of range") from None
        self.private = self._key.private_numbers().private_value.to_bytes(KEY_BYTES, "big")
        self.public = self._key.public_key().public_bytes(
            Encoding.X962, PublicFormat.CompressedPoint
        )

    def agree(self, public: bytes) -> bytes:
        """Returns the key that this pair shares with the owner of a public key."""
        return self._key.exchange(ec.ECDH(), parse_public_key(public))


@functools.lru_cache(maxsize=1024)
def parse_public_key(public: bytes) -> ec.EllipticCurvePublicKey:
    """Returns the key in a compressed point, or raises DataError."""
    try:
        if len(public) == _POINT_BYTES:
            return ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, public)
    except ValueError:
        pass
    raise DataError("a public key is not a compressed P-256 point")


def session_id(pairs: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Returns a cohort's id, from each position's public noise key and public encryption key."""
    keys = (key for pair in pairs for key in pair)
    return hashlib.sha256(b"".join(be32(len(key)) + key for key in keys)).digest()


def encrypt(key: bytes, message: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, message, None)


def decrypt(key: bytes, frame: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(frame[:_NONCE_BYTES], frame[_NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        raise DataError("a pair of shares does not decrypt") from None


def split(key: bytes, count: int, threshold: int) -> list[bytes]:
    """Returns a Shamir share of the key for each of `count` positions."""
    number, prime = int.from_bytes(key, "big"), np.uint64(_PRIME)
    digits = [(number >> _DIGIT_BITS * n) % (1 << _DIGIT_BITS) for n in reversed(range(_DIGITS))]
    drawn = [[secrets.randbelow(_PRIME) for _ in digits] for _ in range(threshold - 1)]
    points = np.arange(1, count + 1, dtype=np.uint64)[:, None]
    values = np.zeros((count, _DIGITS), np.uint64)
    for coefficients in np.array([*drawn, digits], np.uint64):
        values = (values * points + coefficients) % prime
    return [row.tobytes() for row in values.astype(">u4")]


def rebuild(shares: Mapping[int, Sequence[bytes]], threshold: int) -> list[bytes]:
    """Returns several keys, from at least `threshold` positions' shares of each.

    Raises:
        DataError: A share is wrong. That always shows if there are more than `threshold` of them.
    """
    points = [position + 1 for position in shares]
    joined = b"".join(share for row in shares.values() for share in row)
    values = np.frombuffer(joined, ">u4").reshape(len(points), -1).astype(np.uint64)
    weights = _lagrange_weights(points[:threshold], [0, *points[threshold:]])
    # In two halves, so that no sum of products overflows.
    half, prime = np.uint64(1 << 16), np.uint64(_PRIME)
    high, low = (part @ values[:threshold] % prime for part in np.divmod(weights, half))
    found = (high * half + low) % prime
    digits = found[0].reshape(-1, _DIGITS)
    is_too_long = (digits >> np.uint64(_DIGIT_BITS)).any() or (digits[:, 0] > 0xFF).any()
    if is_too_long or (found[1:] != values[threshold:]).any():
        raise DataError("the shares of a key do not agree")
    numbers = (functools.reduce(lambda n, d: n << _DIGIT_BITS | d, row) for row in digits.tolist())
    return [number.to_bytes(KEY_BYTES, "big") for number in numbers]


def _lagrange_weights(points: Sequence[int], targets: Sequence[int]) -> np.ndarray:
    """Returns the matrix that takes a polynomial's values at the points to those at the targets."""

    def distances(x: int) -> int:
        return functools.reduce(lambda p, y: p * (x - y or 1) % _PRIME, points, 1)

    own = [distances(x) for x in points]
    rows = [
        [
            whole * pow(each * (target - x), -1, _PRIME) % _PRIME
            for x, each in zip(points, own, strict=True)
        ]
        for target, whole in zip(targets, map(distances, targets), strict=True)
    ]
    return np.array(rows, np.uint64)
