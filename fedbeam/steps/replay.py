"""Recomputes a committed round, and explains any difference."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

from fedbeam.checkpoints.tensors import TensorDifference, compare
from fedbeam.compression import Buffer
from fedbeam.errors import (
    CorruptRunError,
    FedbeamError,
    MissingFileError,
    NotReadyError,
    RoundError,
)
from fedbeam.formats.update import read_tensors
from fedbeam.runs import paths, records
from fedbeam.runs.attempts import Attempt, Partial, Shard
from fedbeam.runs.records import Commit, Verdicts
from fedbeam.runs.run import Run
from fedbeam.steps.round import apply
from fedbeam.steps.tasks import library_versions, load_server_step
from fedbeam.storage import Folder

# These errors mean that the round differs. Any other is a failure of the replay itself.
_FINDINGS = (CorruptRunError, MissingFileError, NotReadyError, RoundError)


@dataclasses.dataclass(frozen=True)
class RoundReplay:
    """What replaying one round found."""

    round: int
    status: Literal["same", "differs", "expired"]
    causes: list[str] = dataclasses.field(default_factory=list)
    differences: list[TensorDifference] = dataclasses.field(default_factory=list)
    """Between the committed and the recomputed savepoint. Never shown for a plan with noise."""


@dataclasses.dataclass(frozen=True)
class Replayer:
    """The steps around the fold of a replay. They leave what they find in `scratch`."""

    run: Run
    scratch: Folder

    def shards(self, round: int) -> list[Shard]:
        """Returns the shards that the round's commit records, or none if that record is damaged."""
        try:
            workspace = self.scratch / f"{round:06d}"
            return Attempt.again(self.run, self.run.commit(round), workspace).shards
        except CorruptRunError as error:
            self._store(RoundReplay(round, "differs", [str(error)]))
            return []

    def compare(self, partials: Sequence[Partial]) -> None:
        """Applies a round's partials, and compares the outputs with the commit's."""
        commit = self.run.commit(partials[0].shard.attempt.round)
        causes, differences = list(self._damaged_outputs(commit)), []
        try:
            causes += _changed_uploads(partials)
            outputs = apply(partials).files
            if mismatch := _mismatch(commit, outputs):
                causes += [mismatch, *([] if causes else self._other_causes(commit))]
                differences = self._differences(commit, outputs[paths.SAVEPOINT])
        except _FINDINGS as error:
            causes += [] if causes and isinstance(error, MissingFileError) else [str(error)]
        status: Literal["same", "differs"] = "differs" if causes else "same"
        self._store(RoundReplay(commit.round, status, list(dict.fromkeys(causes)), differences))
        self.scratch.delete(f"{commit.round:06d}/partials")

    def result(self, round: int) -> RoundReplay:
        path = f"results/{round}.json"
        return records.load(self.scratch.read(path), RoundReplay, self.scratch.locate(path))

    def count_finished(self) -> int:
        return sum(name.endswith(".json") for name in self.scratch.list("results"))

    def _store(self, finding: RoundReplay) -> None:
        path = f"results/{finding.round}.json"
        # A repeat of this step finds the partials deleted, so only the first result is right.
        if not self.scratch.exists(path):
            self.scratch.write(path, records.dump(finding), durable=False)

    def _damaged_outputs(self, commit: Commit) -> Iterator[str]:
        commits = [commit]
        if commit.round == self.run.info.first_round + 1:  # No other round checks the first.
            commits.append(self.run.commit(commit.round - 1))
        for each in commits:
            for name in each.outputs:
                try:
                    self.run.read_output(each, name)
                except CorruptRunError as error:
                    yield str(error)

    def _differences(self, commit: Commit, savepoint: Buffer) -> list[TensorDifference]:
        # Both have the same noise, so their difference would show a client's update without any.
        if commit.config.task.noise:
            return []
        try:
            committed = read_tensors(self.run.read_output(commit, paths.SAVEPOINT))
            return compare(committed, read_tensors(savepoint))
        except FedbeamError:
            return []

    def _other_causes(self, commit: Commit) -> list[str]:
        """Returns why intact inputs may give other outputs."""
        if not commit.replayable:
            return ["The round is not replayable: the plan has randomness that cannot be seeded."]
        then = commit.versions
        now = library_versions(load_server_step(self.run, commit.config))
        return [
            f"The round ran with {name} {then.get(name, 'off')}, and this process has "
            f"{now.get(name, 'off')}."
            for name in sorted({*then, *now} - {"format"})
            if then.get(name) != now.get(name)
        ] or [
            "Its inputs and library versions are unchanged, so the processor may compute otherwise."
        ]


def _changed_uploads(partials: Sequence[Partial]) -> Iterator[str]:
    attempt = partials[0].shard.attempt
    present = attempt.uploads.list() if any(partial.error for partial in partials) else None
    for partial in partials:
        assert partial.shard.committed is not None
        listing = partial.shard.read_listing()
        then = attempt.run.read_record(partial.shard.committed, Verdicts).accepted(listing)
        now = then if partial.error else partial.read_verdicts().accepted(listing)
        for path in then:
            if present is not None and path not in present and not attempt.uploads.exists(path):
                yield f"The upload {attempt.uploads.locate(path)} is missing."
            elif now.get(path) != then[path]:
                yield f"The upload {attempt.uploads.locate(path)} changed after it was counted."


def _mismatch(commit: Commit, outputs: dict[str, Buffer]) -> str | None:
    hashes = {(name, records.sha256(data)) for name, data in outputs.items()}
    committed = {(name, file.sha256) for name, file in commit.outputs.items()}
    names = sorted({name for name, _ in hashes ^ committed})
    return f"Recomputed, {', '.join(names[:5])} came out otherwise." if names else None
