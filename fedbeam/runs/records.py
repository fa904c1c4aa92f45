"""The run folder's JSON files: what each holds, and how it is written and read.

These classes are the stored format. Give a new field a default that keeps the meaning of older
files. An older release refuses a run.json or commit.json with a field that it does not know.
"""

import dataclasses
import datetime
import hashlib
import json
import operator
import secrets
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from fedbeam.compression import Buffer
from fedbeam.errors import CorruptRunError, NewerRunError
from fedbeam.privacy.accounting import Event, Ledger, Total
from fedbeam.runs.config import FEATURES, RoundConfig, Settings, TaskInfo

FORMAT_VERSION = 2

Record = TypeVar("Record")


@dataclasses.dataclass(frozen=True)
class StoredFile:
    """A file of the run, with the hash that it must have."""

    path: str
    sha256: str

    @classmethod
    def of(cls, path: str, data: Buffer) -> "StoredFile":
        return cls(path, sha256(data))


Files = dict[str, StoredFile]
"""Files by the names in `paths`, such as `SAVEPOINT`."""

Fingerprints = dict[str, tuple[int | None, int]]
"""Each upload's size and checksum, by path."""


@dataclasses.dataclass(frozen=True)
class Parent:
    """The run that a fork came from."""

    url: str
    id: str


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """run.json."""

    format_version: int
    id: str
    created_at: str
    settings: Settings
    plan: TaskInfo | None = None
    model: TaskInfo | None = None
    """A run has a plan or a model."""
    first_round: int = 0
    """The number of the commit that holds the initial savepoint. A fork keeps its parent's."""
    parent: Parent | None = None
    features: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Counts:
    """How many uploads a round had."""

    listed: int = 0
    """The accepted, the rejected and the excluded together."""
    accepted: int = 0
    rejected: int = 0
    excluded: int = 0
    shards: int = 0
    bytes_read: int = 0
    left_out: int = 0
    """How many of the accepted Krum did not use."""


@dataclasses.dataclass(frozen=True)
class Spending:
    """What a run with noise has spent, up to and with one commit."""

    total: Total
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    event: Event | None = None
    """What this round spent. A first commit has none."""
    participations: StoredFile | None = None
    """The private table of how many rounds each client has been in."""


@dataclasses.dataclass(frozen=True)
class Commit:
    """commit.json. It never holds a client's name."""

    round: int
    previous_sha256: str
    """Of the commit before it; for the first, of run.json."""
    attempt: str
    execution: str
    config: RoundConfig
    outputs: Files
    versions: dict[str, str | int]
    """Of the libraries, and of the format. Release 0.1.0 ignores new fields, but cannot read a
    number here, and so never adds a round after a commit of a later format."""
    committed_at: str
    features: list[str] = dataclasses.field(default_factory=list)
    inputs: Files = dataclasses.field(default_factory=dict)
    imported: bool = False
    uploads: str = ""
    """A path within the run, or else an absolute path or URL. The first commit has none."""
    record: StoredFile | None = None
    counts: Counts = Counts()
    seconds: float | None = None
    moved: float | None = None
    """The L2 distance between the model before and after."""
    replayable: bool = True
    spent: Spending | None = None


@dataclasses.dataclass(frozen=True)
class ShardListing:
    """The files of one shard. Its uploads are read, and added, in this order."""

    uploads: dict[str, int | None]
    excluded: list[str]
    duplicates: list[str]
    exhausted: list[str] = dataclasses.field(default_factory=list)
    """Those of the uploads whose clients have been in as many rounds as they may."""


@dataclasses.dataclass(frozen=True)
class Verdicts:
    """What was found for each of a shard's uploads."""

    sizes: list[int | None]
    checksums: list[int]
    reasons: dict[str, str]
    """By path, for the rejected ones."""

    def accepted(self, listing: ShardListing) -> Fingerprints:
        """Returns the fingerprints of the accepted uploads, in order."""
        found = zip(listing.uploads, self.sizes, self.checksums, strict=True)
        return {path: (size, crc) for path, size, crc in found if path not in self.reasons}


@dataclasses.dataclass(frozen=True)
class RoundRecord:
    """The private part of a commit, which expires with the uploads."""

    seed: StoredFile
    listings: list[StoredFile]
    verdicts: list[StoredFile]
    rejected: dict[str, str]
    """Client name to reason."""
    left_out: list[str] = dataclasses.field(default_factory=list)
    """The accepted clients whom Krum did not use."""


@dataclasses.dataclass(frozen=True)
class RoundInputs:
    """The files that a round starts from."""

    files: Files
    imported: bool = False
    stale: list[str] = dataclasses.field(default_factory=list)
    """Uploads that were trained on the state that an import replaced."""
    revision: int = 0
    """The revision of the run's config at the time of the import."""


@dataclasses.dataclass(frozen=True)
class Start:
    """A round's start.json. Release 0.1.0 cannot read this form, and so leaves the round alone."""

    imported_inputs: RoundInputs | None


@dataclasses.dataclass(frozen=True)
class Change:
    """A file in rounds/changes/. Each includes the earlier ones, so a round reads only the last."""

    config: RoundConfig
    round: int
    """The round that was open when the change was made."""
    made_at: str
    notes: list[str]
    """What changed, in words. A change that only repeats a missed one has none."""
    features: list[str]
    values: dict[str, Any]
    """The tensors that it set in the state, by name."""
    task: Files
    """The plan and the clients' plan, where they are not the first commit's."""
    inputs: Files
    """What `round` starts from, if not from the commit before it."""
    edited: int
    """The last revision that made files for `round`, or 0."""
    renewed: int
    """The last revision that replaced what the clients of `round` train on, or 0."""
    total: Total | None


@dataclasses.dataclass(frozen=True)
class ClientConfig:
    """clients/config.json: what a model run's clients need beside the model's file."""

    id: str = ""
    """Lets a client tell one run from another."""
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The run's --client-config."""
    structure: Any = None
    """How to arrange the tensors for a client's function, unless by name."""


def sha256(data: Buffer) -> str:
    return hashlib.sha256(data).hexdigest()


def new_id() -> str:
    return secrets.token_hex(8)


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def dump(record: Any) -> bytes:
    """Returns the record as compact JSON."""
    # Not msgspec's encoder, which refuses file names that are not valid UTF-8.
    return json.dumps(_to_builtins(record), separators=(",", ":")).encode()


def load(data: bytes, kind: type[Record], where: str) -> Record:
    """Returns the record in the file at `where`, or raises CorruptRunError."""
    try:
        return msgspec.convert(json.loads(data), kind)
    except ValueError:
        raise damaged(where) from None


def dump_with_hash(record: Any) -> bytes:
    """Returns JSON that holds its own SHA-256, so that damage shows even in the newest file."""
    fields = _to_builtins(record)
    return json.dumps({**fields, "seal": sha256(dump(fields))}, indent=1).encode() + b"\n"


def load_with_hash(
    data: bytes, kind: type[Record], where: str, migrate: Callable[[dict], None] = lambda _: None
) -> Record:
    """Returns the record that `dump_with_hash` wrote. `migrate` updates the fields of format 1.

    Raises:
        CorruptRunError: The file changed after it was written.
        NewerRunError: It has a format, feature or field that this release does not know.
    """
    fields = load(data, dict, where)
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise _too_new(where, f"format version {version}")
    fields.pop("seal", None)
    if dump_with_hash(fields) != data:
        raise damaged(where)
    for feature in fields.get("features", ()):
        if feature not in FEATURES:
            raise _too_new(where, f"the feature {feature}")
    migrate(fields)
    try:
        record = msgspec.convert(fields, kind)
    except ValueError:
        raise damaged(where) from None
    for name in _unknown_fields(fields, record):
        raise _too_new(where, f"the setting {name}")
    return record


def damaged(where: str) -> CorruptRunError:
    remedy = "fork the run from an earlier round."
    if where.endswith("/run.json"):  # A fork would have to read it.
        remedy = (
            "start another run from its last round N, with `fedbeam init NEW --plan RUN/plan.pb "
            "--checkpoint RUN/rounds/N/savepoint.ckpt` or, for a model, `fedbeam init NEW --model "
            "RUN/clients/N+1/model.safetensors`. That run's privacy totals start again from zero."
        )
    return CorruptRunError(
        f"{where} is damaged: it changed after it was written. Restore it from a backup, "
        f"or {remedy}"
    )


def _to_builtins(record: Any) -> Any:
    # A caller may give a round's number as a NumPy integer.
    return msgspec.to_builtins(record, enc_hook=operator.index)


def _unknown_fields(fields: dict, record: object) -> Iterator[str]:
    for name, value in fields.items():
        if name not in vars(record):
            yield name
        elif dataclasses.is_dataclass(vars(record)[name]):
            yield from _unknown_fields(value, vars(record)[name])


def _too_new(where: str, what: str) -> NewerRunError:
    return NewerRunError(
        f"{where} has {what}, which is newer than this fedbeam knows. Upgrade fedbeam."
    )
