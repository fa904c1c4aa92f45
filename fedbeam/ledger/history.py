"""What committed rounds came to."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from fedbeam.errors import CorruptRunError
from fedbeam.ledger import paths
from fedbeam.ledger.expiry import Expiry
from fedbeam.ledger.records import Commit, ShardListing, Verdicts
from fedbeam.ledger.run import Run
from fedbeam.ledger.uploads import list_uploads


@dataclasses.dataclass(frozen=True)
class RoundResult:
    round: int
    accepted: int
    rejected: dict[str, str] | None
    """Client name to reason; `None` once the round's uploads have expired."""
    metrics: dict[str, Any]
    savepoint: str
    """Its path or URL."""
    client_init: str | None
    """The path or URL of the next round's."""
    commit: Commit = dataclasses.field(repr=False)
    already_done: bool = False
    """Whether an earlier call, or a rival driver, committed the round."""


def round_result(run: Run, commit: Commit, expiry: Expiry | None = None) -> RoundResult:
    client_init = commit.outputs.get(paths.CLIENT_INIT)
    return RoundResult(
        round=commit.round,
        accepted=commit.counts.accepted,
        rejected=_read_rejected(run, commit, expiry or Expiry.read(run)),
        metrics=read_metrics(run, commit),
        savepoint=run.folder.locate(commit.outputs[paths.SAVEPOINT].path),
        client_init=run.folder.locate(client_init.path) if client_init else None,
        commit=commit,
    )


def read_metrics(run: Run, commit: Commit) -> dict[str, Any]:
    has_metrics = paths.METRICS in commit.outputs
    return json.loads(run.read_output(commit, paths.METRICS)) if has_metrics else {}


def read_listings(run: Run, commit: Commit) -> Iterator[ShardListing]:
    return (run.read_record(file, ShardListing) for file in run.record(commit).listings)


def read_shards(run: Run, commit: Commit) -> Iterator[tuple[ShardListing, Verdicts]]:
    record = run.record(commit)
    for listing, verdicts in zip(record.listings, record.verdicts, strict=True):
        yield run.read_record(listing, ShardListing), run.read_record(verdicts, Verdicts)


def late_uploads(run: Run, commit: Commit) -> list[str]:
    """The paths of the uploads that arrived after the round was listed, and were never used."""
    late = set(list_uploads(run.resolve(commit.uploads or "")))
    for listing in read_listings(run, commit):
        late.difference_update(listing.paths)
    return sorted(late)


def _read_rejected(run: Run, commit: Commit, expiry: Expiry) -> dict[str, str] | None:
    if commit.round <= expiry.uploads:
        return None
    try:
        return run.record(commit).rejected if commit.counts.rejected else {}
    except CorruptRunError:
        if commit.round <= Expiry.read(run).uploads:  # It expired this very moment.
            return None
        raise
