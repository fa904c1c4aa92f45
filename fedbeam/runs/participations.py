"""Keeps the counts for `--max-participations`. Each commit names one private table of them."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from fedbeam.runs import paths, records
from fedbeam.runs.records import ShardListing, StoredFile
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import client_name
from fedbeam.storage import Folder

if TYPE_CHECKING:
    from fedbeam.privacy.participation import Participations


def read(run: Run, table: StoredFile | None) -> "Participations":
    from fedbeam.privacy.participation import Participations  # `status` does without NumPy.

    return Participations.decode(run.read(table)) if table else Participations.empty()


def write(folder: Folder, round: int, counts: "Participations") -> StoredFile:
    """Stores a table under a new name. It takes effect only once a commit refers to it."""
    data = counts.encode()
    file = StoredFile.of(f"{paths.numbered(paths.PARTICIPATIONS, round)}/{records.new_id()}", data)
    folder.write(file.path, data)
    return file


def counts_before(run: Run, round: int) -> "Participations":
    """Returns the counts that a round starts from."""
    spent = run.commit(round - 1).spent
    return read(run, spent.participations if spent else None)


def mark_exhausted(shard: ShardListing, counts: "Participations", limit: int) -> ShardListing:
    """Returns the shard, noting whose clients have been in as many rounds as they may."""
    is_exhausted = counts.of(map(client_name, shard.uploads)) >= limit
    exhausted = list(itertools.compress(shard.uploads, is_exhausted))
    return dataclasses.replace(shard, exhausted=exhausted)


def explain_exhausted(limit: int | None) -> str:
    return f"its client has used up the run's --max-participations, {limit}"


def add(run: Run, round: int, uploads: Iterable[str]) -> StoredFile:
    """Stores the counts after a round that accepts these uploads."""
    counts = counts_before(run, round).add(map(client_name, uploads))
    return write(run.folder, round, counts)


def delete_old(run: Run, round: int) -> None:
    """Deletes the tables that a committed round has made needless.

    The one before it stays, for a fork or a rival that has just read the last commit.
    """
    for number in paths.numbers(run.folder.children(paths.PARTICIPATIONS)):
        if number < round - 1:
            run.folder.delete(paths.numbered(paths.PARTICIPATIONS, number))
