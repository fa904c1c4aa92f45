"""How many rounds each client has been in, kept without the clients' names."""

import dataclasses
import hashlib
import secrets
from collections.abc import Iterable

import numpy as np

_KEY_BYTES = 32
_ID, _COUNT = np.dtype("<u8"), np.dtype("<u4")


@dataclasses.dataclass(frozen=True, eq=False)
class Participations:
    """A table of 12 bytes for each client: a keyed hash of its name, and its count.

    Two names with one hash would share a count, which only stops both of them sooner.
    """

    key: bytes = dataclasses.field(repr=False)
    ids: np.ndarray
    """Sorted."""
    counts: np.ndarray

    @classmethod
    def empty(cls) -> "Participations":
        return cls.decode(secrets.token_bytes(_KEY_BYTES))

    @classmethod
    def decode(cls, data: bytes) -> "Participations":
        size = (len(data) - _KEY_BYTES) // (_ID.itemsize + _COUNT.itemsize)
        ids = np.frombuffer(data, _ID, size, _KEY_BYTES)
        counts = np.frombuffer(data, _COUNT, size, _KEY_BYTES + ids.nbytes)
        return cls(data[:_KEY_BYTES], ids, counts)

    def encode(self) -> bytes:
        return b"".join([self.key, self.ids.data, self.counts.data])

    def of(self, clients: Iterable[str]) -> np.ndarray:
        """Returns each client's count."""
        ids = self._ids(clients)
        places, known = self._find(ids)
        counts = np.zeros(len(ids), _COUNT)
        counts[known] = self.counts[places[known]]
        return counts

    def add(self, clients: Iterable[str]) -> "Participations":
        """Returns the table after a round of these clients."""
        ids, times = np.unique(self._ids(clients), return_counts=True)
        places, known = self._find(ids)
        counts, new = self.counts.copy(), ~known
        counts[places[known]] += times[known].astype(_COUNT)
        return Participations(
            self.key,
            np.insert(self.ids, places[new], ids[new]),
            np.insert(counts, places[new], times[new]),
        )

    def _ids(self, clients: Iterable[str]) -> np.ndarray:
        keyed, digests = hashlib.blake2b(key=self.key, digest_size=_ID.itemsize), bytearray()
        for client in clients:
            each = keyed.copy()
            each.update(client.encode(errors="surrogatepass"))
            digests += each.digest()
        return np.frombuffer(digests, _ID)

    def _find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each id is or belongs, and whether it is there."""
        places = np.searchsorted(self.ids, ids)
        known = places < len(self.ids)
        known[known] = self.ids[places[known]] == ids[known]
        return places, known
