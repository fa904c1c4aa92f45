"""Finds the files that an expiry deletes. Nothing of an open round is among them."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Literal

from fedbeam.ledger import paths
from fedbeam.ledger.expiry import Expiry
from fedbeam.ledger.run import Run
from fedbeam.ledger.uploads import list_uploads

Kind = Literal["uploads", "records and seeds", "savepoints", "client files", "abandoned attempts"]


@dataclasses.dataclass(frozen=True)
class Doomed:
    """The files `names` below `path`, or by default the whole folder."""

    kind: Kind
    round: int
    path: str
    names: tuple[str, ...] | None = None


def find_doomed(run: Run, expiry: Expiry, last_round: int) -> Iterator[Doomed]:
    """In the order to delete them in: a round's record goes only after its uploads."""

    def folders(kind: Kind, prefix: str, through: int) -> Iterator[Doomed]:
        for round in paths.numbers(run.folder.children(prefix)):
            if round <= through:
                yield Doomed(kind, round, paths.numbered(prefix, round))

    records = list(folders("records and seeds", paths.ATTEMPTS, expiry.uploads))
    yield from folders("uploads", paths.UPLOADS, expiry.uploads)
    for record in records:
        yield from _uploads_elsewhere_in_the_run(run, record.round)
    yield from records
    yield from folders("records and seeds", paths.IMPORTS, expiry.uploads)
    yield from folders("abandoned attempts", paths.SCRATCH, expiry.uploads)
    if expiry.savepoints >= 0:
        for path in sorted(run.folder.list(paths.ROUNDS)):
            folder, _, name = path.partition("/")
            for round in paths.numbers([folder] if name == paths.SAVEPOINT else []):
                if round <= expiry.savepoints:
                    yield Doomed("savepoints", round, paths.numbered(paths.ROUNDS, round), (name,))
        yield from folders("savepoints", paths.STATE, expiry.savepoints + 1)
        yield from folders("client files", paths.CLIENTS, expiry.savepoints + 1)
    yield from _abandoned(run, range(expiry.uploads + 1, last_round + 1))


def _uploads_elsewhere_in_the_run(run: Run, round: int) -> Iterator[Doomed]:
    if round <= run.info.first_round:
        return
    commit = run.commit(round)
    inside = run.folder.relative_path(run.resolve(commit.uploads or ""))
    if inside and not inside.startswith(f"{paths.UPLOADS}/"):
        yield Doomed("uploads", round, inside, tuple(list_uploads(run.folder / inside)))


def _abandoned(run: Run, rounds: range) -> Iterator[Doomed]:
    """Attempts at rounds that another attempt won, and what a winner did not clear away."""
    parts = collections.defaultdict(set)
    for path in run.folder.list(paths.ATTEMPTS):
        folder, attempt, part, *_ = [*path.split("/"), "", ""]
        for round in paths.numbers([folder]):
            parts[round].add((attempt, part if part in ("partials", "outputs") else ""))
    for round in sorted(parts):
        if round in rounds and (len(parts[round]) > 1 or round == run.info.first_round):
            winner = run.commit(round).attempt
            for attempt, part in sorted({(a, p if a == winner else "") for a, p in parts[round]}):
                if attempt != winner or part:
                    path = f"{paths.attempt(round, attempt)}/{part}".removesuffix("/")
                    yield Doomed("abandoned attempts", round, path)
