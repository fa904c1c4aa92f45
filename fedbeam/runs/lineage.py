"""A run's ancestors, and the folders of uploads that it and they have counted."""

import contextlib
import math
import posixpath
import re
from collections.abc import Collection, Iterator

from fedbeam.errors import FedbeamError, RunError
from fedbeam.runs import paths, records
from fedbeam.runs.run import Run
from fedbeam.storage import Folder


def run_name(url: str) -> str:
    """Returns the last part of a run's URL. The rest may be a private path, or a signature."""
    return re.split("[/@]", url.partition("?")[0].rstrip("/"))[-1]


def ancestors(run: Run) -> Iterator[Run]:
    """Yields a fork's parent, that one's parent and so on, as far as they can be found."""
    while (parent := run.info.parent) is not None:
        # Runs that were moved together still lie side by side.
        beside = f"{run.folder.url.rpartition('/')[0]}/{run_name(parent.url)}"
        found = _open_if(run, beside, parent.id, FedbeamError)
        found = found or _open_if(run, parent.url, parent.id, RunError)
        if found is None:
            return
        yield found
        run = found


def note_source(run: Run, round: int, source: str) -> None:
    """Notes, before the commit, that a round counts this folder. The commit is what decides."""
    if source != paths.uploads(round):  # That folder's name says it.
        run.folder.write(f"{paths.SOURCES}/{_key(source)}-{round}", b"")


def require_uncounted(run: Run, round: int, folder: Folder, uploads: Collection[str]) -> None:
    """Raises if the folder overlaps with one whose uploads the run or an ancestor has counted."""
    subfolders = {
        parent for path in set(map(posixpath.dirname, uploads)) for parent in _with_parents(path)
    }
    urls = {*_with_parents(folder.url), *map(folder.locate, subfolders)}
    for target in folder.link_targets(uploads):
        urls.update(_with_parents(target))
    candidates = list(map(Folder, urls))
    for relative, reusable_from in _relatives(run, round, folder):
        counted = _counting_round(relative, candidates)
        if counted is not None and counted < reusable_from:
            raise RunError(
                f"Round {counted} of {relative} already counted the uploads in {folder}, and no "
                f"update may count twice. Give round {round} a folder of its own."
            )
    inside = run.folder.relative_path(folder) or ""
    is_own = run.uploads(round).relative_path(folder) is not None
    holds_run = folder.relative_path(run.folder) is not None
    if holds_run or (not is_own and inside.partition("/")[0] in paths.OWN):
        raise RunError(
            f"{folder} holds other files of the run than round {round}'s uploads. "
            "Leave out --updates, or name a folder with nothing else in it."
        )


def _open_if(run: Run, url: str, wanted_id: str, ignored: type[Exception]) -> Run | None:
    with contextlib.suppress(ignored):
        found = Run.open(run.open_beside(url))
        return found if found.info.id == wanted_id else None
    return None


def _relatives(run: Run, round: int, folder: Folder) -> Iterator[tuple[Run, float]]:
    """Yields the run and its relatives, each with its first round whose uploads may be reused."""
    yield run, round
    # With noise, a second release from the same uploads would spend their privacy twice.
    noisy, family, child = run.config().task.noise, _family(run), run
    for ancestor in ancestors(run):
        round = min(round, child.info.first_round + 1)
        family, child = family | _family(ancestor), ancestor
        yield ancestor, math.inf if noisy else round
    # The folder's own run may be a parent that has moved, or another of its forks.
    url, found, _ = folder.url.rpartition(f"/{paths.UPLOADS}/")
    if noisy and found:
        with contextlib.suppress(RunError):
            holder = Run.open(run.open_beside(url))
            if family & _family(holder):
                yield holder, math.inf


def _family(run: Run) -> set[str]:
    return {run.info.id, *([run.info.parent.id] if run.info.parent else [])}


def _counting_round(run: Run, folders: list[Folder]) -> int | None:
    sources = set(map(run.source_name, folders))
    keys = set(map(_key, sources))
    notes = (name.partition("-") for name in run.folder.children(paths.SOURCES))
    rounds = [int(round) for key, _, round in notes if key in keys]
    rounds += paths.numbers(source.removeprefix(f"{paths.UPLOADS}/") for source in sources)
    for round in sorted(rounds):
        committed = run.info.first_round < round and run.is_committed(round)
        if committed and run.commit(round).uploads in sources:
            return round
    return None


def _with_parents(path: str) -> Iterator[str]:
    while path.strip("/"):
        yield path
        path = posixpath.dirname(path)


def _key(source: str) -> str:
    return records.sha256(source.encode(errors="surrogateescape"))[:32]
