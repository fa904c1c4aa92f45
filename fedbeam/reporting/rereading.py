"""Reads again the uploads that a round accepted."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from fedbeam.checkpoints import Checkpoint
from fedbeam.engine.fold import Folding
from fedbeam.errors import DataError
from fedbeam.privacy.seeds import Seed
from fedbeam.reporting.acceptance import without_state_bounds
from fedbeam.reporting.deltas import DeltaReader
from fedbeam.runs.history import read_shards
from fedbeam.runs.records import Commit
from fedbeam.runs.run import Run
from fedbeam.steps.tasks import load_plan


class Rereader:
    def __init__(self, run: Run, commit: Commit) -> None:
        self._run, self._commit = run, commit
        self._folder = run.resolve(commit.uploads)
        self._present = self._folder.list()
        self._plan = load_plan(run)
        # The round has checked those bounds, and the state that holds them may have expired.
        self._aggregation = dataclasses.replace(
            without_state_bounds(self._plan.aggregation),
            max_upload_bytes=run.config().settings.max_upload_bytes,
        )
        self.deltas = DeltaReader.of(self._plan, self._aggregation)
        self.changed: set[str] = set()

    def read(self) -> Iterator[tuple[str, Checkpoint, np.ndarray, float]]:
        """Each accepted upload's path and update, and its delta's direction and length."""
        with Folding(self._plan, self._aggregation, Seed.draw()).examiner() as examine:
            for listing, verdicts in read_shards(self._run, self._commit):
                receipts = verdicts.accepted(listing)
                accepted = [path for path in receipts if path not in verdicts.reasons]
                self.changed.update(path for path in accepted if path not in self._present)
                files = {path: self._present[path] for path in accepted if path in self._present}
                contents = self._folder.read_each(files, self._aggregation.upload_limit)
                for path, data in zip(files, contents, strict=True):
                    try:
                        update, unpacked = examine(data)
                    except DataError:
                        update = None
                    if data and update and (len(data), update.checksum) == receipts[path]:
                        yield path, update, *self.deltas.direction(update, unpacked)
                    else:
                        self.changed.add(path)
