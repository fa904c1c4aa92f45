"""Keeps a folder of uploads from being counted twice."""

import contextlib
import math
import posixpath
from collections.abc import Iterable, Iterator

from fedbeam.errors import RunError
from fedbeam.ledger import paths, records
from fedbeam.ledger.run import Run
from fedbeam.storage import Folder

_OURS = (paths.UPLOADS, paths.CLIENTS, paths.ROUNDS, paths.PRIVATE)


def source_name(run: Run, folder: Folder) -> str:
    """Relative if it lies within the run, so that the run can be moved."""
    return run.folder.relative_path(folder) or folder.url


def note_source(run: Run, round: int, source: str) -> None:
    """Call it before the commit. The note only points there: the commit is what counts."""
    if source != paths.numbered(paths.UPLOADS, round):
        run.folder.write(f"{paths.SOURCES}/{_key(source)}-{round}", b"")


def require_uncounted(run: Run, round: int, folder: Folder, uploads: Iterable[str]) -> None:
    """Raises if the folder is, holds or lies in one that the run or its ancestors counted."""
    inside = run.folder.relative_path(folder)
    own = (run.folder / paths.numbered(paths.UPLOADS, round)).relative_path(folder)
    subfolders = {parent for path in uploads for parent in _parents(path)}
    candidates = [folder, *(folder / path for path in subfolders)]
    candidates += [Folder(url) for url in _parents(folder.url)]
    for ancestor, before in _lineage(run, round, folder):
        if (counted := _counting_round(ancestor, candidates)) is not None and counted < before:
            raise RunError(
                f"Round {counted} of {ancestor} already counted the uploads in {folder}, and no "
                f"update may count twice. Give round {round} a folder of its own."
            )
    holds_run = folder.relative_path(run.folder) is not None
    if holds_run or (own is None and inside and inside.partition("/")[0] in _OURS):
        raise RunError(
            f"{folder} holds other files of the run than round {round}'s uploads. "
            "Leave out --updates, or name a folder with nothing else in it."
        )


def _lineage(run: Run, round: int, folder: Folder) -> Iterator[tuple[Run, float]]:
    """The run and its relatives, each with its first round whose uploads may be reused."""
    yield run, round
    # With noise, a second release from the same uploads would spend their privacy twice.
    noisy, family = run.info.plan.noise, _family(run)
    with contextlib.suppress(RunError):
        while (parent := run.info.parent) is not None:
            round = min(round, run.info.first_round + 1)
            run = Run.open(run.open_beside(parent.url))
            if run.info.id != parent.id:
                break
            family |= _family(run)
            yield run, math.inf if noisy else round
    # The folder's own run may be a parent that has moved, or another of its forks.
    holder, found, _ = folder.url.rpartition(f"/{paths.UPLOADS}/")
    if noisy and found:
        with contextlib.suppress(RunError):
            if family & _family(run := Run.open(run.open_beside(holder))):
                yield run, math.inf


def _family(run: Run) -> set[str]:
    return {run.info.id, *([run.info.parent.id] if run.info.parent else [])}


def _counting_round(run: Run, folders: list[Folder]) -> int | None:
    sources = {source_name(run, folder) for folder in folders}
    keys = set(map(_key, sources))
    notes = (name.partition("-") for name in run.folder.children(paths.SOURCES))
    rounds = [int(round) for key, _, round in notes if key in keys]
    rounds += paths.numbers(source.removeprefix(f"{paths.UPLOADS}/") for source in sources)
    for round in sorted(rounds):
        committed = run.info.first_round < round and run.is_committed(round)
        if committed and run.commit(round).uploads in sources:
            return round
    return None


def _parents(path: str) -> Iterator[str]:
    while path != (path := posixpath.dirname(path)) and path:
        yield path


def _key(source: str) -> str:
    return records.sha256(source.encode(errors="surrogateescape"))[:32]
