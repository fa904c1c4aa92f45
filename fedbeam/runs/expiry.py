"""What has expired: the marks that record it, and the files to delete.

The marks are written before anything is deleted. No file of the open round ever expires.
"""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Literal

from fedbeam.runs import paths
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import list_uploads

Kind = Literal["uploads", "records and seeds", "savepoints", "client files", "abandoned attempts"]


@dataclasses.dataclass(frozen=True)
class Expiry:
    """The last rounds whose uploads, and whose savepoints, have expired."""

    uploads: int = -1
    savepoints: int = -1

    @classmethod
    def read(cls, run: Run) -> "Expiry":
        marks = run.folder.children(paths.EXPIRED)

        def last(kind: str) -> int:
            return max(paths.numbers(mark.removeprefix(f"{kind}-") for mark in marks), default=-1)

        return cls(last("uploads"), last("savepoints"))

    def write(self, run: Run) -> None:
        """Stores each mark as a file of its own, so that a rival writer cannot move it back."""
        for kind, round in dataclasses.asdict(self).items():
            if round >= 0:
                mark = f"{kind}-{round:06d}"
                run.folder.write(f"{paths.EXPIRED}/{mark}", b"")
                marks = run.folder.children(paths.EXPIRED)
                older = [each for each in marks if each.startswith(kind) and each < mark]
                run.folder.delete(paths.EXPIRED, older)

    def prevents_replay(self, round: int) -> bool:
        return round <= self.uploads or round - 1 <= self.savepoints


@dataclasses.dataclass(frozen=True)
class ExpiredFiles:
    """The files `names` below `path`, or by default the whole folder."""

    kind: Kind
    round: int
    path: str
    names: tuple[str, ...] | None = None


def find_expired(
    run: Run, expiry: Expiry, before: Expiry, last_round: int
) -> Iterator[ExpiredFiles]:
    """Yields the files to delete, in order: a round's record goes only after its uploads."""

    def folders(kind: Kind, prefix: str, through: int) -> Iterator[ExpiredFiles]:
        for round in paths.numbers(run.folder.children(prefix)):
            if round <= through:
                yield ExpiredFiles(kind, round, paths.numbered(prefix, round))

    records = list(folders("records and seeds", paths.ATTEMPTS, expiry.uploads))
    yield from folders("uploads", paths.UPLOADS, expiry.uploads)
    for record in records:
        yield from _uploads_elsewhere_in_the_run(run, record.round)
    yield from records
    yield from folders("records and seeds", paths.COHORTS, expiry.uploads)
    yield from folders("records and seeds", paths.IMPORTS, expiry.uploads)
    yield from folders("abandoned attempts", paths.SCRATCH, expiry.uploads)
    if expiry.savepoints >= 0:
        yield from reversed(list(_savepoints(run, expiry.savepoints, before.savepoints)))
        yield from folders("savepoints", paths.STATE, expiry.savepoints + 1)
        yield from folders("client files", paths.CLIENTS, expiry.savepoints + 1)
    yield from _abandoned(run, range(expiry.uploads + 1, last_round + 1))


def _savepoints(run: Run, last: int, marked: int) -> Iterator[ExpiredFiles]:
    """Yields the savepoints from round `last` back, without looking at every round.

    They are deleted oldest first. So once a round up to `marked` has none, no earlier one has.
    """
    for round in range(last, run.info.first_round - 1, -1):
        folder = paths.numbered(paths.ROUNDS, round)
        names = tuple(name for name in run.folder.list(folder) if name.startswith("savepoint."))
        if names:
            yield ExpiredFiles("savepoints", round, folder, names)
        elif round <= marked:
            return


def _uploads_elsewhere_in_the_run(run: Run, round: int) -> Iterator[ExpiredFiles]:
    if round <= run.info.first_round:
        return
    inside = run.folder.relative_path(run.resolve(run.commit(round).uploads))
    if inside and not inside.startswith(f"{paths.UPLOADS}/"):
        yield ExpiredFiles("uploads", round, inside, tuple(list_uploads(run.folder / inside)))


def _abandoned(run: Run, rounds: range) -> Iterator[ExpiredFiles]:
    """Yields the attempts that lost a round, and the working files that a winner left behind."""
    found: dict[int, dict[str, set[str]]] = collections.defaultdict(dict)
    for path in run.folder.list(paths.ATTEMPTS):
        folder, attempt, part, *_ = [*path.split("/"), "", ""]
        for round in paths.numbers([folder]):
            leftovers = found[round].setdefault(attempt, set())
            leftovers |= {part} & {"partials", "outputs"}
    for round, attempts in sorted(found.items()):
        is_tidy = round != run.info.first_round and list(attempts.values()) == [set()]
        if is_tidy or round not in rounds:
            continue
        winner = run.commit(round).attempt
        for attempt, leftovers in sorted(attempts.items()):
            folder = paths.attempt(round, attempt)
            parts = [f"{folder}/{part}" for part in sorted(leftovers)]
            for path in parts if attempt == winner else [folder]:
                yield ExpiredFiles("abandoned attempts", round, path)
