"""The last step of a round: the server step, then the commit, then publishing."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence

from fedbeam.errors import FedbeamError
from fedbeam.runs import commits, lineage, paths, records
from fedbeam.runs.attempts import Attempt, Shard
from fedbeam.runs.records import Commit, RoundRecord, StoredFile
from fedbeam.steps import folding, stepping
from fedbeam.steps.folding import Partial
from fedbeam.steps.tasks import library_versions, load_plan


def fold_for_commit(attempt: Attempt, shard: Shard) -> Partial:
    with _noting_failure(attempt):
        return folding.fold_shard(attempt, shard)


def commit_round(attempt: Attempt, partials: Sequence[Partial]) -> Commit:
    """Returns the round's commit, whichever attempt made it. Safe to run twice, even at once."""
    run = attempt.run
    with _noting_failure(attempt):
        try:
            stepped = stepping.step(attempt, partials)
            commit = _describe(attempt, stepped)
        except FedbeamError:
            # The winner, maybe another execution of this very step, clears the partials away.
            if not run.is_committed(attempt.round):
                raise
            winner = commits.finish_publishing(run, attempt.round)
        else:
            if attempt.source != paths.uploads(attempt.round):
                lineage.note_source(run, attempt.round, attempt.source)
            winner = commits.try_commit(run, commit, stepped.outputs)
        if winner.attempt != attempt.id:
            attempt.discard()
        return winner


def _describe(attempt: Attempt, stepped: stepping.Stepped) -> Commit:
    """Writes the private record, and returns the commit that refers to it."""
    from fedbeam.engine.check import plan_noise  # Workers that only fold load no TensorFlow.

    run, partials, execution = attempt.run, stepped.partials, records.new_id()
    workspace = paths.attempt(attempt.round, attempt.id)
    verdicts = [StoredFile(f"{workspace}/{p.verdicts.path}", p.verdicts.sha256) for p in partials]
    rejected = stepping.read_rejected(attempt, partials)
    record = records.dump(RoundRecord(attempt.seed, attempt.listings, verdicts, rejected))
    run.folder.write(record_path := f"{workspace}/record-{execution}.json", record)
    return commits.new_commit(
        attempt.round,
        attempt.config,
        stepped.outputs,
        library_versions(),
        previous_sha256=records.sha256(run.commit_bytes(attempt.round - 1)),
        attempt=attempt.id,
        execution=execution,
        inputs=attempt.inputs,
        imported=attempt.imported,
        uploads=attempt.source,
        record=StoredFile.of(record_path, record),
        counts=dataclasses.replace(
            attempt.counts,
            accepted=sum(partial.accepted for partial in partials),
            rejected=len(rejected),
            bytes_read=sum(partial.bytes_read for partial in partials),
        ),
        seconds=round(time.time() - attempt.started, 3),
        moved=stepped.moved,
        replayable=not plan_noise(load_plan(run)).unseedable,
    )


@contextlib.contextmanager
def _noting_failure(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except FedbeamError as error:
        with contextlib.suppress(FedbeamError):
            attempt.note_failure(error)
        raise
