"""Writes and reads a run's changes of config, and replaces its clients' files after one.

One conditional write decides a change. All that follows it may be repeated, by anyone.
"""

import contextlib
import dataclasses
from collections.abc import Iterable

from fedbeam.errors import MissingFileError
from fedbeam.runs import paths, records
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.records import Change, StoredFile
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import is_upload
from fedbeam.storage import Folder


@dataclasses.dataclass(frozen=True)
class PastChange:
    """One call of `configure`."""

    round: int
    """The first round that the change applies to."""
    made_at: str
    notes: list[str]


def list_changes(run: Run) -> list[PastChange]:
    """Returns the run's changes, the oldest first."""
    found = []
    for revision in range(1, run.config().revision + 1):
        change = run.change(revision)
        round = change.round
        while _ran_before(run, round, revision):  # It had begun before the change.
            round += 1
        found += [PastChange(round, change.made_at, change.notes)] if change.notes else []
    return found


def try_write(run: Run, change: Change) -> bool:
    """Writes a change. Returns False if a rival has taken its revision number."""
    if "format" not in run.commit(change.round - 1).versions:
        _shut_out_format_1(run, change.round)
    temp_dir = paths.numbered(paths.IMPORTS, change.round)
    data = records.dump_with_hash(change)
    return run.folder.create(paths.change(change.config.revision), data, temp_dir=temp_dir)


def was_missed(run: Run, change: Change) -> bool:
    """Whether the round that a change made files for has been committed without them."""
    return bool(change.edited) and _ran_before(run, change.round, change.edited)


def is_renewed(run: Run, since: RoundConfig) -> bool:
    """Whether a change has replaced what clients train on, since that config."""
    later = range(since.revision + 1, run.config().revision + 1)
    return any(run.change(revision).renewed == revision for revision in later)


def renew(run: Run, change: Change, again: bool = False) -> None:
    """Sets aside the uploads that were trained on replaced files, then publishes the new files.

    With `again` it publishes even if that was done, as a commit may have published over it.
    """
    aside = _aside(change.round, change.renewed)
    is_done = run.folder.exists(f"{aside}.done")
    if not is_done:
        _set_aside(run, change.round, aside)
    if again or not is_done:
        is_model = change.config.settings.model is not None
        files = {name: file for name, file in change.inputs.items() if paths.is_for_clients(name)}
        task = run.task_file(paths.CLIENT_PLAN, change.config)
        for name, file in {paths.CLIENT_PLAN: task, **files}.items():
            _replace(run, paths.published(change.round - 1, name, is_model), file, change.round)
        run.folder.write(f"{aside}.done", b"")
    if _ran_before(run, change.round, change.renewed):
        restore_uploads(run, change.round)


def count_set_aside(run: Run, change: Change) -> int:
    """Returns how many uploads this very change took out of its round."""
    return len(run.folder.list(_aside(change.round, change.config.revision)))


def restore_uploads(run: Run, round: int) -> None:
    """Puts back what was set aside from a round that was committed after all, so it can replay."""
    ran_under = run.commit(round).config.revision
    for revision in range(run.config().revision, ran_under, -1):
        aside = run.folder / _aside(round, revision)
        _copy(aside, run.uploads(round), filter(is_upload, aside.list()))


def _shut_out_format_1(run: Run, open_round: int) -> None:
    """Stops release 0.1.0, which knows no changes, from beginning another round."""
    for round in (open_round, open_round + 1):  # It may have begun the first.
        start = records.Start(run.read_import(round))
        run.folder.write(paths.import_record(round), records.dump_with_hash(start))


def _ran_before(run: Run, round: int, revision: int) -> bool:
    return run.is_committed(round) and run.commit(round).config.revision < revision


def _aside(round: int, revision: int) -> str:
    return f"{paths.numbered(paths.IMPORTS, round)}/set-aside-{revision}"


def _set_aside(run: Run, round: int, aside: str) -> None:
    """Moves a round's uploads away, which frees their names for the same clients' next ones."""
    uploads, listed = run.uploads(round), f"{aside}.json"

    def versions() -> dict[str, str]:
        return {path: repr(mark) for path, mark in uploads.versions().items() if is_upload(path)}

    # Only the first list is stored, so that a slower rival moves no upload that came later.
    run.folder.create(listed, records.dump(versions()))
    stale = records.load(run.folder.read(listed), dict[str, str], run.folder.locate(listed))
    _copy(uploads, run.folder / aside, dict(stale.items() & versions().items()))
    if not run.is_committed(round):
        uploads.delete("", dict(stale.items() & versions().items()))


def _copy(source: Folder, target: Folder, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(MissingFileError):  # A rival has moved it.
            target.write(name, source.read(name))


def _replace(run: Run, path: str, file: StoredFile, round: int) -> None:
    """Puts a file where clients look for it, and keeps the old one, which a commit refers to."""
    data, temp_dir = run.read(file), paths.numbered(paths.IMPORTS, round)
    with contextlib.suppress(MissingFileError):
        if (before := run.folder.read(path)) == data:
            return
        run.folder.write(paths.replaced(path, records.sha256(before)), before, temp_dir=temp_dir)
    run.folder.write(path, data, temp_dir=temp_dir)
