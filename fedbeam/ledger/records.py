"""What the run folder's JSON files hold. These classes are the stored format: only add to them,
and give every new field a default."""

import dataclasses
import datetime
import hashlib
import json
import secrets
from typing import Any, TypeVar

import msgspec

from fedbeam.errors import CorruptRunError
from fedbeam.ledger import paths

FORMAT_VERSION = 1

Record = TypeVar("Record")


@dataclasses.dataclass(frozen=True)
class StoredFile:
    path: str
    sha256: str

    @classmethod
    def of(cls, path: str, data: bytes) -> "StoredFile":
        return cls(path, sha256(data))


Files = dict[str, StoredFile]
"""By the names in `paths`, such as `SAVEPOINT`."""

Receipts = dict[str, tuple[int | None, int]]
"""Each upload's size and checksum, by path."""


@dataclasses.dataclass(frozen=True)
class Settings:
    min_clients: int
    phase: str
    clear_secure_sums: bool = False
    wrap_integers: bool = False
    shard_size: int | None = None
    max_upload_bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class PlanInfo:
    """Enough to speak of the plan without opening it."""

    sha256: str
    path: str
    update_tensors: int
    update_bytes: int
    noise: bool


@dataclasses.dataclass(frozen=True)
class Parent:
    url: str
    id: str
    commit_sha256: str
    """Of the parent's last commit that the fork shares."""


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """run.json."""

    format_version: int
    id: str
    created_at: str
    plan: PlanInfo
    settings: Settings
    first_round: int = 0
    """The number of the commit that holds the initial savepoint. A fork keeps its parent's."""
    parent: Parent | None = None


@dataclasses.dataclass(frozen=True)
class Counts:
    listed: int = 0
    """Clients: the accepted, the rejected and the excluded."""
    accepted: int = 0
    rejected: int = 0
    excluded: int = 0
    shards: int = 0
    bytes_read: int = 0


@dataclasses.dataclass(frozen=True)
class Commit:
    """commit.json. It never holds a client's name."""

    round: int
    previous_sha256: str
    """Of the commit before it; for the first, of run.json."""
    attempt: str
    execution: str
    outputs: Files
    versions: dict[str, str]
    committed_at: str
    inputs: Files = dataclasses.field(default_factory=dict)
    imported: bool = False
    uploads: str | None = None
    """A path within the run, or else an absolute path or URL."""
    record: StoredFile | None = None
    counts: Counts = Counts()
    seconds: float | None = None
    moved: float | None = None
    """The L2 distance between the model before and after."""
    replayable: bool = True

    @property
    def state_files(self) -> Files:
        """The outputs that the next round starts from."""
        others = (paths.METRICS, paths.PLAN, paths.CLIENT_PLAN)
        return {name: file for name, file in self.outputs.items() if name not in others}


@dataclasses.dataclass(frozen=True)
class ShardListing:
    """The files of one shard. Its uploads are read, and added, in this order."""

    uploads: dict[str, int | None]
    excluded: list[str]
    duplicates: list[str]

    @property
    def paths(self) -> list[str]:
        return [*self.uploads, *self.excluded, *self.duplicates]


@dataclasses.dataclass(frozen=True)
class Verdicts:
    """What was found for each of a shard's uploads."""

    sizes: list[int | None]
    checksums: list[int]
    reasons: dict[str, str]
    """By path, for the rejected ones."""

    def receipts(self, listing: ShardListing) -> Receipts:
        pairs = zip(self.sizes, self.checksums, strict=True)
        return dict(zip(listing.uploads, pairs, strict=True))


@dataclasses.dataclass(frozen=True)
class RoundRecord:
    """The private part of a commit, which expires with the uploads."""

    seed: StoredFile
    listings: list[StoredFile]
    verdicts: list[StoredFile]
    rejected: dict[str, str]
    """Client name to reason."""


@dataclasses.dataclass(frozen=True)
class Start:
    """The files that a round starts from."""

    files: Files
    imported: bool = False
    stale: list[str] = dataclasses.field(default_factory=list)
    """Uploads that were trained on the state that an import replaced."""


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def new_id() -> str:
    return secrets.token_hex(8)


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def dump(record: Any) -> bytes:
    # Not msgspec's encoder, which refuses file names that are not valid UTF-8.
    return json.dumps(msgspec.to_builtins(record), separators=(",", ":")).encode()


def load(data: bytes, kind: type[Record], where: str) -> Record:
    try:
        return msgspec.convert(json.loads(data), kind)
    except (ValueError, msgspec.ValidationError):
        raise damaged(where) from None


def seal(record: Any) -> bytes:
    """JSON that carries its own SHA-256, for the files whose hash nothing later may hold."""
    fields = msgspec.to_builtins(record)
    return json.dumps({**fields, "seal": sha256(dump(fields))}, indent=1).encode() + b"\n"


def unseal(data: bytes, kind: type[Record], where: str) -> Record:
    fields = load(data, dict, where)
    fields.pop("seal", None)
    if seal(fields) != data:
        raise damaged(where)
    return load(data, kind, where)


def damaged(where: str) -> CorruptRunError:
    return CorruptRunError(
        f"{where} is damaged: it changed after it was written. Restore it from a backup, "
        "or fork the run from an earlier round."
    )
