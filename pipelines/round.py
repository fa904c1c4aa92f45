"""Runs one round as one Beam job."""

import dataclasses
from collections.abc import Collection

from fedbeam.errors import FedbeamError, JobError, NotReadyError, RoundError, UsageError
from fedbeam.pipelines.runners.dataflow import DataflowJob
from fedbeam.pipelines.runners.direct import fold_workers
from fedbeam.pipelines.runners.launcher import Launcher
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.pipelines.runners.progress import Progress, reporting
from fedbeam.runs import commits, lineage, paths
from fedbeam.runs.attempts import Attempt
from fedbeam.runs.history import RoundResult, round_result
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import cut_into_shards, list_uploads
from fedbeam.storage import Listing, Location, StorageOptions, open_folder
from fedbeam.storage.kept import keeping_writes
from fedbeam.transforms.round import RunRound


@dataclasses.dataclass(frozen=True)
class SubmittedRound:
    round: int
    uploads: int
    job: DataflowJob


def run_round(
    run: Location,
    round: int | None = None,
    updates: Location | None = None,
    options: BeamOptions = None,
    *,
    exclude: Collection[str] = (),
    storage_options: StorageOptions = None,
    progress: Progress | None = None,
) -> RoundResult:
    """Runs the open round. If `round` names one that is committed, returns what that came to."""
    launcher = Launcher(options)
    launcher.require_runnable()
    # On the DirectRunner, this process reads back every seed, listing and partial that it writes.
    with keeping_writes(open_folder(run) / paths.ATTEMPTS):
        begun = _begin_unless_done(launcher, run, round, updates, exclude, storage_options)
        return run_attempt(begun, launcher, progress) if isinstance(begun, Attempt) else begun


def submit_round(
    run: Location,
    round: int | None = None,
    updates: Location | None = None,
    options: BeamOptions = None,
    *,
    exclude: Collection[str] = (),
    storage_options: StorageOptions = None,
) -> SubmittedRound | RoundResult:
    """Like `run_round`, but leaves the job to Dataflow, where it commits and publishes alone."""
    launcher = Launcher(options)
    if not launcher.is_dataflow:
        raise UsageError(
            "--no-wait needs --runner=DataflowRunner: any other job ends with this process."
        )
    begun = _begin_unless_done(launcher, run, round, updates, exclude, storage_options)
    if not isinstance(begun, Attempt):
        return begun
    try:
        job = launcher.submit(RunRound(begun), name=_job_name(begun))
    except UsageError:
        begun.discard()
        raise
    if job.id is None and job.template is None:  # A dry run.
        begun.discard()
    return SubmittedRound(begun.round, begun.counts.listed - begun.counts.excluded, job)


def begin_round(
    run: Location,
    round: int | None = None,
    updates: Location | None = None,
    *,
    exclude: Collection[str] = (),
    storage_options: StorageOptions = None,
) -> Attempt:
    """Lists the open round's uploads and draws its seed, for `fedbeam.transforms.RunRound`."""
    opened, number = _open_round(run, round, updates, storage_options)
    if opened.is_committed(number):
        raise RoundError(f"Round {number} of {opened} is committed. Begin a later one.")
    return _begin(opened, number, updates, exclude)


def begin_attempt(
    run: Run,
    round: int,
    source: str,
    listing: Listing,
    exclude: Collection[str] = (),
    left_out: Collection[str] = (),
) -> Attempt:
    start, settings = run.inputs(round), run.config().settings
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    if source == paths.uploads(round):
        left_out = [*left_out, *start.stale]
    shards = cut_into_shards(listing, exclude, settings.shard_size, left_out)
    if (count := sum(len(shard.uploads) for shard in shards)) < settings.min_clients:
        raise NotReadyError(
            f"Round {round} has {count} uploads in {run.resolve(source)} and needs "
            f"{settings.min_clients}. Run it again when more have arrived."
        )
    return Attempt.begin(run, round, start, source, shards)


def run_attempt(attempt: Attempt, launcher: Launcher, progress: Progress | None) -> RoundResult:
    run, shards = attempt.run, attempt.counts.shards
    try:
        with reporting(progress, attempt.count_folded_shards, shards):
            workers = fold_workers(run, shards)
            launcher.run(RunRound(attempt), name=_job_name(attempt), workers=workers)
    except FedbeamError as error:
        if not run.is_committed(attempt.round):
            failure = attempt.failure() or error
            # After any other failure a commit may still be on its way, and need these files.
            if isinstance(failure, NotReadyError | RoundError | UsageError):
                attempt.discard()
            raise failure from error.__cause__
    if not launcher.is_direct and not run.is_committed(attempt.round):
        raise JobError(
            f"The job for round {attempt.round} of {run} ended without a commit. Check that its "
            "workers use the same storage as this machine, then run it again."
        )
    commit = commits.finish_publishing(run, attempt.round)
    if commit.attempt != attempt.id:
        attempt.discard()
        return _already_done(run, attempt.round)
    return round_result(run, commit)


def _job_name(attempt: Attempt) -> str:
    return f"round-{attempt.round}"


def _begin_unless_done(
    launcher: Launcher,
    location: Location,
    round: int | None,
    updates: Location | None,
    exclude: Collection[str],
    options: StorageOptions,
) -> Attempt | RoundResult:
    launcher.require_reachable(*(open_folder(each) for each in (location, updates) if each))
    run, number = _open_round(location, round, updates, options)
    if run.is_committed(number):
        return _already_done(run, number)
    try:
        return _begin(run, number, updates, exclude)
    except FedbeamError:
        if run.is_committed(number):  # A rival was faster, and its uploads may have expired.
            return _already_done(run, number)
        raise


def _open_round(
    location: Location, round: int | None, updates: Location | None, options: StorageOptions
) -> tuple[Run, int]:
    if updates is not None and round is None:
        raise UsageError(
            "--updates needs --round: without it, a retry would count the same uploads in the "
            "next round. Say which round they are for."
        )
    run = Run.open(location, options)
    last = commits.open_round(run) - 1
    if round is not None and round <= run.info.first_round:
        first = run.info.first_round + 1
        raise UsageError(f"{run} has no round {round} to run: its first is round {first}.")
    if round is not None and round > last + 1:
        raise NotReadyError(f"Round {round} of {run} is not open yet. Run round {last + 1} first.")
    return run, round or last + 1


def _begin(run: Run, round: int, updates: Location | None, exclude: Collection[str]) -> Attempt:
    own = paths.uploads(round)
    folder = run.folder / own if updates is None else run.open_beside(updates)
    listing = list_uploads(folder)
    if updates is not None:
        lineage.require_uncounted(run, round, folder, listing)
    return begin_attempt(run, round, run.source_name(folder), listing, exclude)


def _already_done(run: Run, round: int) -> RoundResult:
    commit = commits.finish_publishing(run, round)
    return dataclasses.replace(round_result(run, commit), already_done=True)
