"""Deletes a run's old data."""

import contextlib
import dataclasses
from collections.abc import Collection

from fedbeam.errors import StorageError, UsageError
from fedbeam.runs import commits, paths
from fedbeam.runs.expiry import ExpiredFiles, Expiry, find_expired
from fedbeam.runs.history import keep_late_counts
from fedbeam.runs.run import Run
from fedbeam.storage import Location, StorageOptions

# A mark, with a round's number after it: from that round on, expired folders outside the run have
# not been reported to the user yet. It lets the next call report them if this one is killed.
_UNTOLD = "untold-"


@dataclasses.dataclass(frozen=True)
class Expired:
    """Files of one kind and round."""

    kind: str
    round: int
    path: str
    files: int
    size: int


@dataclasses.dataclass(frozen=True)
class ExpireResult:
    """What `expire` deleted, and what it could not."""

    deleted: bool
    """False for a dry run, in which `expired` lists what would be deleted."""
    expired: list[Expired]
    outside: list[str]
    """Expired folders that lie outside the run, also by a link, and that only you can delete."""
    kept: dict[str, str | None] = dataclasses.field(default_factory=dict)
    """Places that still hold some of the deleted data, each with the time until which the bucket
    keeps it. That is `None` where it stays until someone with more rights deletes it."""
    versions_unknown: bool = False
    """Whether the bucket would not list old versions, so that it may still have some."""


def expire(
    run: Location,
    keep_uploads: int,
    keep_savepoints: int | None = None,
    *,
    yes: bool = False,
    storage_options: StorageOptions = None,
) -> ExpireResult:
    """Deletes old uploads, seeds, savepoints and abandoned attempts, and returns what they were.

    In a bucket with versioning, it deletes their old versions too.

    Args:
        run: The run's path or URL.
        keep_uploads: How many of the last rounds keep their uploads.
        keep_savepoints: How many keep their savepoints; by default all.
        yes: Whether to delete. Without it, the result only lists the files.
        storage_options: Arguments for the fsspec file system.
    """
    if keep_uploads < 0:
        raise UsageError(f"Cannot keep the uploads of {keep_uploads} rounds. Give 0 or more.")
    if keep_savepoints is not None and keep_savepoints < 1:
        raise UsageError("The next round needs the newest savepoint. Keep at least 1.")
    opened = Run.open(run, storage_options)
    head, before = opened.head(), Expiry.read(opened)
    expiry = Expiry(
        uploads=max(head.round - keep_uploads, before.uploads),
        savepoints=max(head.round - (keep_savepoints or head.round + 1), before.savepoints),
    )
    marks = [mark for mark in opened.folder.children(paths.EXPIRED) if mark.startswith(_UNTOLD)]
    first = max(before.uploads, opened.info.first_round) + 1
    first = min([first, *paths.numbers(mark.removeprefix(_UNTOLD) for mark in marks)])
    newly = range(first, expiry.uploads + 1)
    sources = (opened.resolve(opened.commit(round).uploads) for round in newly)
    outside = [str(folder) for folder in sources if opened.folder.relative_path(folder) is None]
    if yes:
        commits.finish_publishing(opened, head.round)
        if outside:
            marks.append(f"{_UNTOLD}{first:06d}")
            opened.folder.write(f"{paths.EXPIRED}/{marks[-1]}", b"")
        keep_late_counts(opened, (opened.commit(n) for n in newly if n > before.uploads))
        expiry.write(opened)
    # What was deleted before, such as each round's partial sums, may live on as old versions.
    view = opened.folder.with_old_versions()
    opened = dataclasses.replace(opened, folder=view or opened.folder)
    expired = []
    kept: dict[str, str | None] = {}
    for files in list(find_expired(opened, expiry, before, head.round)):
        sizes = _sizes(opened, files)
        real = opened.open_beside(opened.folder.locate(files.path))  # It may be behind a link.
        if opened.folder.relative_path(real) is None:
            outside += [str(real)] if sizes else []
            continue
        if sizes:
            expired.append(Expired(files.kind, files.round, files.path, len(sizes), sum(sizes)))
        if yes:
            kept |= opened.folder.erase(files.path, files.names)
    if yes and marks:
        with contextlib.suppress(StorageError):  # At worst, the folders are named once more.
            opened.folder.delete(paths.EXPIRED, set(marks))
    return ExpireResult(
        yes, expired, list(dict.fromkeys(outside)), kept, versions_unknown=view is None
    )


def _sizes(run: Run, files: ExpiredFiles) -> Collection[int]:
    versions = run.folder.versions(files.path)
    return [
        versions[name][0]
        for name in (versions if files.names is None else files.names)
        if name in versions
    ]
