"""Recomputes a committed round, and says why if it comes out otherwise."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

from fedbeam import checkpoints
from fedbeam.checkpoints.tensors import TensorDifference, compare
from fedbeam.errors import (
    CorruptRunError,
    FedbeamError,
    MissingFileError,
    NotReadyError,
    RoundError,
)
from fedbeam.runs import paths, records
from fedbeam.runs.attempts import Attempt, Shard
from fedbeam.runs.history import read_shards
from fedbeam.runs.records import Commit
from fedbeam.runs.run import Run
from fedbeam.steps import folding, stepping
from fedbeam.steps.folding import Partial
from fedbeam.steps.tasks import library_versions
from fedbeam.storage import Folder

# These say something about the record. Any other error is a failure of the replay itself.
_FINDINGS = (CorruptRunError, MissingFileError, NotReadyError, RoundError)


@dataclasses.dataclass(frozen=True)
class RoundReplay:
    round: int
    status: Literal["same", "differs", "expired"]
    causes: list[str] = dataclasses.field(default_factory=list)
    differences: list[TensorDifference] = dataclasses.field(default_factory=list)
    """Between the committed and the recomputed savepoint. Never shown for a plan with noise."""


@dataclasses.dataclass(frozen=True)
class Unfolded:
    """Stands in for the partial of a shard that could not be folded again."""

    shard: Shard
    causes: list[str]


@dataclasses.dataclass(frozen=True)
class Replayer:
    run: Run
    scratch: Folder

    def fold(self, shard: Shard) -> Partial | Unfolded:
        try:
            attempt = self._attempt(self.run.commit(shard.round))
            try:
                return folding.fold_shard(attempt, shard)
            except MissingFileError as error:
                there = attempt.uploads.list()
                listed = attempt.listing(shard.position).uploads
                gone = [attempt.uploads.locate(path) for path in listed if path not in there]
                return Unfolded(
                    shard, [f"The upload {url} is missing." for url in gone] or [str(error)]
                )
        except _FINDINGS as error:
            return Unfolded(shard, [str(error)])

    def compare(self, partials: Sequence[Partial | Unfolded]) -> int:
        """Leaves its finding in scratch space, for `result`. Returns the round."""
        commit = self.run.commit(partials[0].shard.round)
        causes, differences = list(self._damaged_outputs(commit)), []
        causes += [cause for p in partials if isinstance(p, Unfolded) for cause in p.causes]
        try:
            attempt = self._attempt(commit)
            folded = [partial for partial in partials if isinstance(partial, Partial)]
            causes += self._changed_uploads(commit, attempt, folded)
            if len(folded) == len(partials):
                outputs = stepping.step(attempt, folded).outputs
                if mismatch := _mismatch(commit, outputs):
                    causes += [mismatch, *([] if causes else _other_causes(commit))]
                    differences = self._differences(commit, outputs[paths.SAVEPOINT])
        except _FINDINGS as error:
            causes.append(str(error))
        status: Literal["same", "differs"] = "differs" if causes else "same"
        finding = RoundReplay(commit.round, status, list(dict.fromkeys(causes)), differences)
        # If this step has run before, it took the partials away, and its finding is the true one.
        if not self.scratch.exists(path := f"results/{commit.round}.json"):
            self.scratch.write(path, records.dump(finding), durable=False)
        self.scratch.delete(f"{commit.round:06d}/partials")
        return commit.round

    def fold_and_compare(self, shards: Sequence[Shard]) -> int:
        return self.compare([self.fold(shard) for shard in shards])

    def result(self, round: int) -> RoundReplay:
        path = f"results/{round}.json"
        return records.load(self.scratch.read(path), RoundReplay, self.scratch.locate(path))

    def finished_rounds(self) -> int:
        return sum(name.endswith(".json") for name in self.scratch.list("results"))

    def _attempt(self, commit: Commit) -> Attempt:
        return Attempt.again(self.run, commit, self.scratch / f"{commit.round:06d}")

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

    def _changed_uploads(
        self, commit: Commit, attempt: Attempt, partials: Sequence[Partial]
    ) -> Iterator[str]:
        shards = list(read_shards(self.run, commit)) if partials else []
        for partial in partials:
            listing, then = shards[partial.shard.position]
            now = folding.read_verdicts(attempt, partial).accepted(listing)
            for path, receipt in then.accepted(listing).items():
                if receipt != now.get(path):
                    yield f"The upload {attempt.uploads.locate(path)} changed after it was counted."

    def _differences(self, commit: Commit, savepoint: bytes) -> list[TensorDifference]:
        # Both have the same noise, so their difference would show a client's update without any.
        if self.run.config().plan.noise:
            return []
        try:
            committed = checkpoints.decode(self.run.read_output(commit, paths.SAVEPOINT))
            return compare(committed, checkpoints.decode(savepoint))
        except FedbeamError:
            return []


def _mismatch(commit: Commit, outputs: dict[str, bytes]) -> str | None:
    hashes = {(name, records.sha256(data)) for name, data in outputs.items()}
    committed = {(name, file.sha256) for name, file in commit.outputs.items()}
    names = sorted({name for name, _ in hashes ^ committed})
    return f"Recomputed, {', '.join(names[:5])} came out otherwise." if names else None


def _other_causes(commit: Commit) -> list[str]:
    """Why intact inputs may give other outputs."""
    if not commit.replayable:
        return ["The round is not replayable: the plan has randomness that cannot be seeded."]
    now = library_versions()
    return [
        f"The round ran with {library} {version}, and this process has {now.get(library)}."
        for library, version in commit.versions.items()
        if version != now.get(library)
    ] or ["Its inputs and library versions are unchanged, so the processor may compute otherwise."]
