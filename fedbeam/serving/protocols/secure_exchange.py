"""The server's side of one cohort's messages, with no clock, network or storage.

Each step takes the devices' messages one by one, and is then closed, which gives the replies.
A malformed message raises DataError, and is not kept.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from google.protobuf.message import DecodeError

from fedbeam.compression import Buffer
from fedbeam.errors import DataError
from fedbeam.formats.cohort import CohortKeys, Dropped, Included
from fedbeam.privacy import sharing
from fedbeam.privacy.masking import Vector
from fedbeam.protos import devices_pb2 as pb


class CohortFailure(Exception):
    """A cohort cannot finish. The message is the reason, and `outcome` its kind in one word."""

    def __init__(self, outcome: str, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


def threshold_for(size: int) -> int:
    """Returns how many shares rebuild a key: so many that no two groups can each give them."""
    return 2 * size // 3 + 1


class Exchange:
    """What the devices of one cohort have sent.

    Args:
        vectors: What each device masks.
        size: How many positions the cohort has.
        threshold: How many shares rebuild a key.
        fewest: The fewest devices that a total may cover, which is at least the threshold.
    """

    def __init__(self, vectors: Sequence[Vector], size: int, threshold: int, fewest: int) -> None:
        self._vectors, self._size = vectors, size
        self._threshold, self._fewest = threshold, fewest
        self._keys: dict[int, pb.PublicKeys] = {}
        self._shares: dict[int, list[bytes]] = {}
        self._session = b""
        self._kinds: tuple[str | None, ...] = ()
        """For each position, the one kind of share that is asked for. It never changes."""
        self._responses: dict[int, list[bytes]] = {}

    def take_keys(self, position: int, keys: pb.PublicKeys) -> None:
        own = {keys.noise, keys.encryption}
        for key in own:  # One bad point would make every other device abort.
            sharing.parse_public_key(key)
        if any(own & {other.noise, other.encryption} for other in self._keys.values()):
            raise DataError("another device has the same key")
        self._keys[position] = pb.PublicKeys(noise=keys.noise, encryption=keys.encryption)

    def close_keys(self, live: Collection[int]) -> pb.KeyList:
        """Returns the list for all. `live` are the positions that have not been dropped."""
        self._keys = {position: keys for position, keys in self._keys.items() if position in live}
        self._require(len(self._keys), self._fewest, "sent keys")
        listed = [self._keys.get(position, pb.PublicKeys()) for position in range(self._size)]
        self._session = sharing.session_id((each.noise, each.encryption) for each in listed)
        return pb.KeyList(keys=listed, session_id=self._session)

    def take_shares(self, position: int, shares: pb.EncryptedShares) -> None:
        is_peer = (other != position and other in self._keys for other in range(self._size))
        if list(map(len, shares.pairs)) != [sharing.SEALED_SHARES_BYTES * peer for peer in is_peer]:
            raise DataError("the list does not hold one pair of shares for each other device")
        self._shares[position] = list(shares.pairs)

    def close_shares(self, live: Collection[int]) -> dict[int, pb.EncryptedShares]:
        """Returns, for each position, the shares that the others made for it."""
        self._shares = {position: row for position, row in self._shares.items() if position in live}
        self._require(len(self._shares), self._fewest, "sent shares")
        rows = [self._shares.get(sender, [b""] * self._size) for sender in range(self._size)]
        return {to: pb.EncryptedShares(pairs=[row[to] for row in rows]) for to in self._shares}

    def close_inputs(self, included: Collection[int]) -> pb.UnmaskingRequest:
        """Fixes who is included and who is dropped, and returns the request that says so."""
        assert not self._kinds and all(position in self._shares for position in included)
        self._require(len(included), self._fewest, "submitted a valid input")
        kinds = dict.fromkeys(self._shares, "noise_key_share")
        kinds |= dict.fromkeys(included, "self_key_share")
        self._kinds = tuple(map(kinds.get, range(self._size)))
        return pb.UnmaskingRequest(dropped=sorted(p + 1 for p in self._shares if p not in included))

    def take_response(self, position: int, response: pb.UnmaskingResponse) -> None:
        if tuple(share.WhichOneof("kind") for share in response.shares) != self._kinds:
            raise DataError("the shares are not the kinds that were asked for")
        asked = zip(response.shares, self._kinds, strict=True)
        shares = [getattr(share, kind) for share, kind in asked if kind]
        if any(len(share) != sharing.SHARE_BYTES for share in shares):
            raise DataError("a share has the wrong length")
        self._responses[position] = shares

    def close_responses(self) -> CohortKeys:
        """Returns the rebuilt keys, after checking them against every share and public key."""
        self._require(len(self._responses), self._threshold, "helped to unmask")
        included, dropped = [], []
        try:
            rebuilt = sharing.rebuild(self._responses, self._threshold)
            for position, key in zip(sorted(self._shares), rebuilt, strict=True):
                public = self._keys[position].noise
                if self._kinds[position] == "self_key_share":
                    included.append(Included(position, key, public))
                elif sharing.KeyPair(key).public == public:
                    dropped.append(Dropped(position, key))
                else:
                    raise DataError("a rebuilt key does not match its public key")
        except DataError as error:
            raise CohortFailure("wrong_share", f"a device sent a wrong share: {error}") from None
        moduli = {vector.name: vector.modulus for vector in self._vectors}
        return CohortKeys(self._session, moduli, included, dropped)

    def _require(self, count: int, needed: int, did: str) -> None:
        if count < needed:
            reason = f"{count} of its {self._size} devices {did}, and it needs {needed}"
            raise CohortFailure("too_few", reason)


def parse_masked(vectors: Sequence[Vector], upload: Buffer) -> list[bytes]:
    """Returns each vector of a device's upload, still packed, or raises DataError."""
    try:
        sent = pb.MaskedVectors.FromString(bytes(upload)).vectors
    except DecodeError:
        raise DataError("the masked upload is malformed") from None
    packed = {name: sent[name].values for name in sent}
    if {name: len(packed[name]) for name in packed} != {v.name: v.packed_bytes for v in vectors}:
        raise DataError("the masked vectors do not have the plan's names and lengths")
    return [packed[vector.name] for vector in vectors]


def sum_masked(vectors: Sequence[Vector], uploads: Iterable[Buffer]) -> dict[str, np.ndarray]:
    """Returns the sums of devices' masked vectors, which are as hidden as each was."""
    totals = {vector.name: np.zeros(vector.length, np.uint64) for vector in vectors}
    for upload in uploads:
        for vector, packed in zip(vectors, parse_masked(vectors, upload), strict=True):
            totals[vector.name] += vector.unpack(packed)
            vector.reduce(totals[vector.name])
    return totals
