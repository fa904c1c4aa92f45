"""What became of each upload of a round."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from fedbeam.errors import CorruptRunError, StorageError
from fedbeam.reporting.reading import committed_rounds
from fedbeam.runs import paths
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.history import RoundResult, late_uploads, read_shards, round_result, select_rounds
from fedbeam.runs.records import Commit
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import client_name, is_upload
from fedbeam.storage import Location, StorageOptions


@dataclasses.dataclass(frozen=True, slots=True)
class Upload:
    client: str
    verdict: Literal["accepted", "rejected", "excluded", "duplicate", "late", "waiting"]
    bytes: int | None = None
    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class RoundUploads:
    round: int
    result: RoundResult | None
    """`None` for the open round."""
    uploads: list[Upload] | None
    """`None` once they have expired."""


def round_uploads(
    run: Location, round: int, *, storage_options: StorageOptions = None
) -> RoundUploads:
    """Lists the uploads of a committed round, or of the open one."""
    opened = Run.open(run, storage_options)
    committed = committed_rounds(opened)
    select_rounds(opened, round, range(committed.start, committed.stop + 1))
    if round not in committed:
        found = opened.folder.versions(paths.uploads(round))
        waiting = sorted(filter(is_upload, found))
        return RoundUploads(
            round, None, [Upload(client_name(p), "waiting", found[p][0]) for p in waiting]
        )
    result = round_result(opened, opened.commit(round))
    expired = result.rejected is None
    return RoundUploads(round, result, None if expired else list(_judged(opened, result.commit)))


def find_late(run: Run, commit: Commit) -> list[str] | None:
    """`None` if nobody can tell: the round has expired, or its `--updates` are out of reach."""
    try:
        return late_uploads(run, commit)
    except StorageError:
        if run.folder.relative_path(run.resolve(commit.uploads)) is None:
            return None
        raise
    except CorruptRunError:
        if commit.round <= Expiry.read(run).uploads:
            return None
        raise


def _judged(run: Run, commit: Commit) -> Iterator[Upload]:
    for listing, verdicts in read_shards(run, commit):
        for path, size in zip(listing.uploads, verdicts.sizes, strict=True):
            reason = verdicts.reasons.get(path)
            yield Upload(client_name(path), "rejected" if reason else "accepted", size, reason)
        yield from (Upload(client_name(path), "excluded") for path in listing.excluded)
        for path in listing.duplicates:
            yield Upload(client_name(path), "duplicate", reason=f"{path} is its second file")
    yield from (Upload(client_name(path), "late") for path in find_late(run, commit) or ())
