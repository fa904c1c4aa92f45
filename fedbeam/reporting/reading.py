"""Reads many small records of a run."""

import concurrent.futures
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fedbeam.runs.evaluations import Evaluation, list_evaluations, read_evaluation
from fedbeam.runs.run import Run

_Key = TypeVar("_Key")
_Record = TypeVar("_Record")

_REQUESTS = 32
_BATCH = 4 * _REQUESTS


def read_many(run: Run, read: Callable[[_Key], _Record], keys: Sequence[_Key]) -> Iterator[_Record]:
    """In order. Object storage is asked for many at once, as each request takes its time."""
    if run.folder.is_local:
        yield from map(read, keys)
        return
    with concurrent.futures.ThreadPoolExecutor(_REQUESTS) as pool:
        for start in range(0, len(keys), _BATCH):
            yield from pool.map(read, keys[start : start + _BATCH])


def committed_rounds(run: Run) -> range:
    return range(run.info.first_round + 1, run.last_round() + 1)


def read_evaluations(run: Run, most: int | None = None) -> list[Evaluation]:
    """All of them, or that many of the latest rounds."""
    keys = list_evaluations(run)[-most if most else 0 :]
    return list(read_many(run, lambda key: read_evaluation(run, *key), keys))
