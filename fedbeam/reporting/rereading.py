"""Reads again the uploads that a round accepted."""

from collections.abc import Iterator

import numpy as np

from fedbeam.formats.update import Update
from fedbeam.reporting.deltas import DeltaReader
from fedbeam.runs.history import read_shards
from fedbeam.runs.records import Commit
from fedbeam.runs.run import Run
from fedbeam.steps.rereading import reread
from fedbeam.steps.tasks import load_plan, load_task


class Rereader:
    """Reads the deltas of a round's accepted uploads."""

    def __init__(self, run: Run, commit: Commit) -> None:
        self._folder, self._task = run.resolve(commit.uploads), load_task(run, commit.config, None)
        shards = (verdicts.accepted(listing) for listing, verdicts in read_shards(run, commit))
        self._accepted = {path: found for shard in shards for path, found in shard.items()}
        plan = load_plan(run, commit.config)
        self.deltas = DeltaReader.of(plan, plan.aggregation)
        self.changed: set[str] = set()

    def read(self) -> Iterator[tuple[str, Update, np.ndarray, float]]:
        """Yields each upload's path and update, and its delta's direction and length."""
        unseen = set(self._accepted)
        for path, _, update in reread(self._task, self._folder, self._accepted):
            unseen.remove(path)
            yield path, update, *self.deltas.direction(update, self._task.unpack(update))
        self.changed |= unseen
