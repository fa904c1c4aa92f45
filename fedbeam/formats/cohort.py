"""A finished cohort of secure aggregation, as two files: its upload, and its private keys.

The upload is a safetensors file, named after its own hash, that holds the hash of the keys.
The keys are stored under that name too, so only what the server stored can be unmasked.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np

from fedbeam.compression import Buffer
from fedbeam.errors import DataError
from fedbeam.formats import safetensors
from fedbeam.formats.update import Update

_KEYS_HASH, _DEVICES = "cohort_keys_sha256", "cohort_devices"
_MAX_TENSORS = 20_000  # This limits the header, since anyone may have written the file.
_MASKED, _PLAIN = "masked/", "plain/"


@dataclasses.dataclass(frozen=True)
class Included:
    """A device whose vectors are in the sum. Its noise key is never rebuilt."""

    position: int
    self_key: bytes = dataclasses.field(repr=False)
    public_noise_key: bytes


@dataclasses.dataclass(frozen=True)
class Dropped:
    """A device whose masks are in the others' vectors. Its self key is never rebuilt."""

    position: int
    noise_key: bytes = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class CohortKeys:
    """The keys that unmask a cohort's sum. They cannot unmask any one device's vector."""

    session: bytes
    moduli: dict[str, int]
    included: list[Included]
    dropped: list[Dropped]
    devices: list[str] = dataclasses.field(default_factory=list)
    """The server's ids for the included devices, so that none takes part twice."""


class Cohort:
    """A stored cohort: one update that stands for many clients."""

    def __init__(self, name: str, file: safetensors.SafetensorsFile, keys: CohortKeys) -> None:
        self.cohort_name, self.keys, self.checksum = name, keys, file.checksum
        self.specs, self.tensor, self.flat = file.specs, file.tensor, file.flat
        self.members: list[Update] = []
        """Each device's plain update, once a validator has opened them."""

    def masked_sum(self, vector: str) -> np.ndarray:
        return self.tensor(_MASKED + vector)

    def checkpoints(self) -> list[memoryview]:
        return [self.tensor(f"{_PLAIN}{n}").data for n in range(len(self.keys.included))]


def encode(
    keys: CohortKeys, masked_sums: Mapping[str, np.ndarray], checkpoints: Sequence[Buffer]
) -> tuple[str, Buffer, bytes]:
    """Returns a cohort's name, its upload, and the file of its keys."""
    private = msgspec.json.encode(keys)
    tensors = {
        _MASKED + name: total.astype(np.min_scalar_type(keys.moduli[name] - 1))
        for name, total in masked_sums.items()
    }
    tensors |= {f"{_PLAIN}{n}": np.frombuffer(each, np.uint8) for n, each in enumerate(checkpoints)}
    metadata = {_KEYS_HASH: hashlib.sha256(private).hexdigest(), _DEVICES: str(len(checkpoints))}
    upload = safetensors.encode(tensors, metadata)
    return _name(upload, len(checkpoints)), upload, private


def decode(upload: Buffer, read_keys: Callable[[str], bytes | None]) -> Cohort:
    """Returns the cohort in an upload, or raises DataError. `read_keys` takes a cohort's name."""
    reader = safetensors.SafetensorsReader(_MAX_TENSORS)
    file = reader.open(upload, checksum=True) if safetensors.is_safetensors(upload) else None
    devices = file.metadata.get(_DEVICES, "") if file else ""
    if not (file and devices.isascii() and devices.isdigit() and len(devices) < 4):
        raise DataError(
            "it is in the clear, but this run takes secure sums only through secure aggregation"
        )
    name = _name(upload, int(devices))
    private = read_keys(name)
    if private is None:
        raise DataError(
            "the round has no keys for it: it has changed, or is another round's cohort"
        )
    if hashlib.sha256(private).hexdigest() != file.metadata.get(_KEYS_HASH):
        raise DataError("its keys changed after they were stored")
    return Cohort(name, file, decode_keys(private))


def decode_keys(private: bytes) -> CohortKeys:
    try:
        return msgspec.json.decode(private, type=CohortKeys)
    except ValueError:
        raise DataError("its keys are damaged") from None


def _name(upload: Buffer, devices: int) -> str:
    return f"cohort-{hashlib.sha256(upload).hexdigest()[:32]}-of-{devices}"
