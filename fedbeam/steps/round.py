"""One round, from its shards to its commit: fold, drop outliers, merge, apply, commit.

Each function may run twice, even at once, so it writes only under names of its own.
"""

import bisect
import collections
import dataclasses
import itertools
import time
from collections.abc import Sequence

import numpy as np

from fedbeam.compression import Buffer
from fedbeam.engine.aggregators import Aggregate, RetryShard, UploadsChanged
from fedbeam.engine.sizes import find_outliers
from fedbeam.errors import (
    CorruptRunError,
    DataError,
    FedbeamError,
    MissingFileError,
    NotReadyError,
    SumOverflowError,
)
from fedbeam.runs import commits, lineage, participations, paths, records
from fedbeam.runs.attempts import Attempt, FoldedRound, Partial, Shard, ShardUploads
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.history import encode_metrics
from fedbeam.runs.records import Commit, RoundRecord, StoredFile, Verdicts
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import client_name, clients_in, require_true_name
from fedbeam.steps import configure, overflow, spending
from fedbeam.steps.tasks import Task, library_versions, load_task, state_files
from fedbeam.storage import map_on_threads

_LARGEST_KEPT = 128 << 20


@dataclasses.dataclass(frozen=True)
class RoundOutputs:
    """What a round came to, before it is committed."""

    files: dict[str, Buffer]
    partials: list[Partial]
    """Those that were merged: after an overflow, not all the ones that were given."""
    moved: float | None
    left_out: list[str]
    """The accepted clients whose updates the aggregator chose not to use."""


def open_config(run: Run, round: int, again: bool = False) -> RoundConfig:
    """Returns the open round's config, once all that its changes need is in place."""
    config = run.config()
    return configure.settle(run, round, again) if config.revision else config


def fold_shard(shard: Shard, earlier: Verdicts | None = None) -> Partial:
    """Checks and adds a shard's uploads, and stores the partial.

    The result is that of the good uploads alone, bit for bit. Those that `earlier` verdicts reject
    are not read again. In a replay, those are the committed verdicts.
    """
    attempt, careful = shard.attempt, False
    try:
        if shard.committed and not earlier:
            earlier = attempt.run.read_record(shard.committed, Verdicts)
        reasons = dict(earlier.reasons) if earlier else {}
        while True:
            try:
                return _fold(shard, earlier, reasons, careful)
            except RetryShard:
                careful = True
    except (MissingFileError, CorruptRunError) as error:  # Trying again would not help.
        return Partial(shard, error=error)
    except FedbeamError as error:
        attempt.note_failure(error)
        raise


def _fold(
    shard: Shard, earlier: Verdicts | None, reasons: dict[str, str], careful: bool
) -> Partial:
    attempt, is_replay = shard.attempt, bool(shard.committed)
    listing, secret = attempt.run.folder.together(shard.read_listing, attempt.read_seed)
    task, seed = _task(attempt), secret.derive(f"shard {shard.position}")
    if listing.exhausted:
        reason = participations.explain_exhausted(attempt.config.settings.max_participations)
        reasons.update(dict.fromkeys(listing.exhausted, reason))
    files = {path: size for path, size in listing.uploads.items() if path not in reasons}
    counted = earlier.accepted(listing) if earlier and not is_replay else {}
    lengths = dict(zip(listing.uploads, earlier.sizes, strict=True) if earlier else listing.uploads)
    validator, checksums, sizes, rejected = task.validator(careful), {}, [], {}

    with task.aggregator.fold(seed, careful) as fold, np.errstate(all="ignore"):
        uploads = fold.read(
            ShardUploads(attempt.uploads, files, task.upload_limit, attempt=attempt)
        )
        for path, upload in zip(files, uploads, strict=True):
            lengths[path] = None if isinstance(upload, DataError) else len(upload)
            try:
                update = validator.open(upload)
                require_true_name(path, update)
                if counted and counted[path] != (lengths[path], update.checksum):
                    raise DataError(overflow.CHANGED)
                measured = [] if is_replay else validator.check(update)
                fold.add(update)
            except DataError as error:
                rejected[path] = str(error)
                continue
            except RetryShard as retry:
                reasons.update({path: str(retry)} if retry.args else {})
                raise
            checksums[path] = update.checksum
            sizes.append(measured)
        content, overflowed = fold.finish() if checksums else (b"", [])

    in_order = [checksums.get(path, 0) for path in lengths]
    verdicts = Verdicts(list(lengths.values()), in_order, reasons | rejected)
    partial = shard.store(content, verdicts, overflowed)
    rows = np.array(sizes, float) if any(sizes) else None
    return dataclasses.replace(partial, clients=sum(map(clients_in, checksums)), sizes=rows)


def compare_sizes(partials: Sequence[Partial]) -> list[tuple[Partial, dict[int, str]]]:
    """Returns each of a round's partials with the outliers that it must lose."""
    measured = [partial.sizes for partial in partials if partial.sizes is not None]
    outliers = {}
    if measured and not any(partial.error for partial in partials):
        rules = _task(partials[0].shard.attempt).size_rules
        outliers = find_outliers(np.concatenate(measured), rules)
    return _by_partial([dataclasses.replace(p, sizes=None) for p in partials], outliers)


def refold(partial: Partial, rejected: dict[int, str]) -> Partial:
    """Returns the partial less some of its accepted uploads. Without any, nothing is read."""
    if not rejected:
        return partial
    verdicts = partial.read_verdicts()
    accepted = list(verdicts.accepted(partial.shard.read_listing()))
    reasons = verdicts.reasons | {accepted[place]: why for place, why in rejected.items()}
    folded = fold_shard(partial.shard, dataclasses.replace(verdicts, reasons=reasons))
    return dataclasses.replace(folded, sizes=None)


def merge(task: Task, partials: Sequence[Partial]) -> Aggregate:
    """Returns the aggregate of the partials, which it takes in order."""
    attempt, count = partials[0].shard.attempt, sum(partial.clients for partial in partials)
    if count < attempt.config.settings.min_clients:
        raise _not_ready(partials, count)
    overflowed = {name for partial in partials for name in partial.overflowed}
    if overflowed:
        raise SumOverflowError("A sum overflows.", tuple(overflowed))
    return task.aggregator.merge(FoldedRound.of(partials), count)


def apply(partials: Sequence[Partial]) -> RoundOutputs:
    """Merges the partials, runs the server step, and prepares the next round's files."""
    for partial in partials:
        if partial.error:
            raise partial.error
    attempt = partials[0].shard.attempt
    task = _task(attempt)
    try:
        aggregate, seed = attempt.run.folder.together(
            lambda: merge(task, partials), attempt.read_seed
        )
        step = task.server_step.apply(_StoredState(attempt), aggregate, seed.derive("server"))
    except SumOverflowError as error:
        blamed = overflow.find_overflowing(task, partials, error.totals)
        return apply([refold(*each) for each in _by_partial(partials, blamed)])
    except UploadsChanged as changed:
        blamed = dict.fromkeys(changed.places, overflow.CHANGED)
        return apply([refold(*each) for each in _by_partial(partials, blamed)])
    accepted = FoldedRound.of(partials).paths if aggregate.left_out else []
    left_out = [client_name(accepted[place]) for place in aggregate.left_out]
    del aggregate  # It may be gigabytes.
    state = task.server_step.prepare(step.savepoint, seed.derive("prepare"))
    files = {**state_files(state), paths.METRICS: encode_metrics(step.metrics)}
    return RoundOutputs(files, list(partials), step.moved, left_out)


def commit(attempt: Attempt, partials: Sequence[Partial]) -> Commit:
    """Applies the partials, commits and publishes. Returns the commit, whoever made it."""
    run = attempt.run
    try:
        outputs = apply(partials)
        winner = commits.try_commit(run, _describe(attempt, outputs), outputs.files)
    except FedbeamError as error:
        # The winner, maybe another execution of this very step, clears the partials away.
        if not run.is_committed(attempt.round):
            attempt.note_failure(error)
            raise
        winner = commits.finish_publishing(run, attempt.round)
        attempt.workspace.delete("partials")
    if winner.attempt != attempt.id:
        attempt.discard()
    if winner.spent and winner.spent.participations:
        participations.delete_old(run, attempt.round)
    open_config(run, attempt.round + 1, again=True)
    return winner


def read_rejected(partials: Sequence[Partial]) -> dict[str, str]:
    """Returns each rejected client's reason."""
    some = [partial for partial in partials if partial.rejected]
    reasons = map_on_threads(lambda partial: partial.read_verdicts().reasons, some)
    return {client_name(path): why for each in reasons for path, why in each.items()}


def _describe(attempt: Attempt, outputs: RoundOutputs) -> Commit:
    """Writes the round's private records, and returns the commit that refers to them."""
    run, partials, execution = attempt.run, outputs.partials, records.new_id()
    workspace, rejected = paths.attempt(attempt.round, attempt.id), read_rejected(partials)
    verdicts = [StoredFile(f"{workspace}/{p.verdicts.path}", p.verdicts.sha256) for p in partials]
    record = records.dump(
        RoundRecord(attempt.seed, attempt.listings, verdicts, rejected, outputs.left_out)
    )
    record_file = StoredFile.of(f"{workspace}/record-{execution}.json", record)
    previous, *_ = run.folder.together(
        lambda: run.commit_bytes(attempt.round - 1),
        lambda: run.folder.write(record_file.path, record),
        lambda: lineage.note_source(run, attempt.round, attempt.source),
    )
    server_step, spent = _task(attempt).server_step, None
    if attempt.config.task.noise:
        spent = spending.spend(attempt, _task(attempt), outputs.files, FoldedRound.of(partials))
    return commits.new_commit(
        attempt.round,
        attempt.config,
        outputs.files,
        library_versions(server_step),
        previous_sha256=records.sha256(previous),
        attempt=attempt.id,
        execution=execution,
        inputs=attempt.inputs,
        imported=attempt.imported,
        uploads=attempt.source,
        record=record_file,
        counts=dataclasses.replace(
            attempt.counts,
            accepted=sum(partial.clients for partial in partials),
            rejected=sum(map(clients_in, rejected)),
            left_out=len(outputs.left_out),
            # The size of an upload can tell of its content, and no noise hides it.
            bytes_read=0 if spent else sum(partial.bytes_read for partial in partials),
        ),
        seconds=round(time.time() - attempt.started, 3),
        moved=outputs.moved,
        replayable=server_step.replayable,
        spent=spent,
    )


def _by_partial(
    partials: Sequence[Partial], rejected: dict[int, str]
) -> list[tuple[Partial, dict[int, str]]]:
    """Turns places among the round's accepted uploads into places within each partial."""
    starts = list(itertools.accumulate((partial.accepted for partial in partials), initial=0))
    found: list[dict[int, str]] = [{} for _ in partials]
    for place, reason in rejected.items():
        position = bisect.bisect(starts, place) - 1
        found[position][place - starts[position]] = reason
    return list(zip(partials, found, strict=True))


def _task(attempt: Attempt) -> Task:
    return load_task(attempt.run, attempt.config, attempt.round, attempt.inputs)


class _StoredState:
    """The `StartingState` in storage. It keeps only small files, to leave the step more memory."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._savepoint = attempt, b""

    @property
    def savepoint(self) -> bytes:
        data = self._savepoint or self._attempt.run.read(self._attempt.inputs[paths.SAVEPOINT])
        if len(data) <= _LARGEST_KEPT:
            self._savepoint = data
        return data

    @property
    def intermediate(self) -> bytes | None:
        file = self._attempt.inputs.get(paths.INTERMEDIATE)
        return self._attempt.run.read(file) if file else None


def _not_ready(partials: Sequence[Partial], count: int) -> NotReadyError:
    attempt, reasons = partials[0].shard.attempt, read_rejected(partials).values()
    commonest = "; ".join(f"{n} for: {r}" for r, n in collections.Counter(reasons).most_common(3))
    return NotReadyError(
        f"Round {attempt.round} has {count} good uploads in {attempt.uploads} and needs "
        f"{attempt.config.settings.min_clients}. Rejected {commonest}. "
        "Run it again when more have arrived."
    )
