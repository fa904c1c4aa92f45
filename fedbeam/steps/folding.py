"""Folds one shard: uploads in storage to a partial in storage."""

import dataclasses
import functools
from collections.abc import Collection, Mapping

from fedbeam.engine import overflow
from fedbeam.engine.fold import Folding
from fedbeam.errors import DataError
from fedbeam.privacy.seeds import Seed
from fedbeam.runs import records
from fedbeam.runs.attempts import Attempt, Shard
from fedbeam.runs.records import StoredFile, Verdicts
from fedbeam.steps.tasks import load_aggregation, load_plan


@dataclasses.dataclass(frozen=True)
class Partial:
    """Refers to what a shard came to. Its paths are within the attempt's workspace."""

    shard: Shard
    path: str
    """There is no such file if no upload was accepted."""
    verdicts: StoredFile
    accepted: int
    rejected: int
    bytes_read: int
    overflowed: tuple[str, ...]


def fold_shard(attempt: Attempt, shard: Shard, barred: Mapping[int, str] | None = None) -> Partial:
    files = attempt.listing(shard.position).uploads
    folding, limit = _folding(attempt, shard)
    folded = folding.fold(functools.partial(attempt.uploads.open_each, files, limit), barred)
    names = list(files)
    reasons = {names[index]: reason for index, reason in folded.reasons.items()}
    verdicts = records.dump(Verdicts(folded.sizes, folded.checksums, reasons))
    # A runner may fold a shard twice, even at once, and an upload may change in between.
    name = f"{shard.position:04d}-{records.new_id()}"
    path = f"partials/{name}.ckpt"
    if folded.partial is not None:
        attempt.workspace.write(path, folded.partial, durable=False)
    attempt.workspace.write(f"verdicts/{name}.json", verdicts, durable=not attempt.recorded)
    return Partial(
        shard=shard,
        path=path,
        verdicts=StoredFile.of(f"verdicts/{name}.json", verdicts),
        accepted=len(files) - len(reasons),
        rejected=len(reasons),
        bytes_read=sum(filter(None, folded.sizes)),
        overflowed=tuple(folded.overflowed),
    )


def read_verdicts(attempt: Attempt, partial: Partial) -> Verdicts:
    path = partial.verdicts.path
    return records.load(attempt.workspace.read(path), Verdicts, attempt.workspace.locate(path))


def measure_shard(
    attempt: Attempt, partial: Partial, overflowed: Collection[str]
) -> dict[int, overflow.Peak]:
    """Reads a shard again for the largest value of each accepted upload."""
    files = attempt.listing(partial.shard.position).uploads
    rejected = read_verdicts(attempt, partial).reasons
    folding, limit = _folding(attempt, partial.shard)
    aggregation = load_aggregation(attempt.run, attempt.inputs)
    peaks = {}
    with folding.examiner() as examine:
        uploads = zip(files, attempt.uploads.read_each(files, limit), strict=True)
        for index, (path, upload) in enumerate(uploads):
            if path not in rejected:
                try:
                    peaks[index] = overflow.peak(aggregation, overflowed, *examine(upload))
                except DataError:  # It has changed since it was added.
                    peaks[index] = (float("inf"), "a tensor")
    return peaks


def read_seed(attempt: Attempt) -> Seed:
    return Seed(attempt.run.read(attempt.seed))


def _folding(attempt: Attempt, shard: Shard) -> tuple[Folding, int]:
    aggregation = load_aggregation(attempt.run, attempt.inputs)
    seed = read_seed(attempt).derive(f"shard {shard.position}")
    return Folding(load_plan(attempt.run), aggregation, seed), aggregation.upload_limit
