"""Runs of a corpus case, in any storage."""

import fedbeam
from fedbeam.storage import open_folder
from tests.support.corpus import Case

CASE = Case("fedavg_adam-v1")


def updates(round=1):
    return [path.read_bytes() for path in sorted(CASE.updates(round).iterdir())]


def upload(folder, round=1, count=12, first=0):
    """The case's updates, over and over, under names of their own."""
    contents = updates(round)
    names = {n: f"uploads/{round:06d}/c{n:06d}.ckpt" for n in range(first, first + count)}
    folder.write_all({name: contents[n % len(contents)] for n, name in names.items()})


def start(location, count=12, **settings):
    """A run whose first round has its uploads, in several shards."""
    folder = open_folder(location)
    CASE.init(folder, **{"shard_size": 3, **settings})
    upload(folder, 1, count)
    return folder


def savepoint(folder, round=1):
    return folder.read(f"rounds/{round:06d}/savepoint.ckpt")


def expected_savepoint(tmp_path, count=12, **settings):
    """What local disk and the DirectRunner make of the same uploads."""
    folder = start(tmp_path / "reference", count, **settings)
    fedbeam.run_round(folder)
    return savepoint(folder)
