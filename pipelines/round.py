"""Runs one round as one Beam job. `fedbeam.steps.round` has what the job does."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from fedbeam.errors import (
    FedbeamError,
    JobError,
    MissingFileError,
    NotReadyError,
    RoundError,
    StorageError,
    UsageError,
)
from fedbeam.pipelines.runners.launcher import Launcher, fold_workers
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.pipelines.runners.progress import Progress, reporting
from fedbeam.runs import changes, commits, lineage
from fedbeam.runs.attempts import Attempt
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.history import RoundResult, round_result
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import list_uploads
from fedbeam.steps.round import open_config
from fedbeam.steps.schedule import require_due
from fedbeam.steps.spending import require_budget
from fedbeam.storage import Location, StorageOptions, open_folder
from fedbeam.transforms.round import RunRound, passes_of

if TYPE_CHECKING:
    from fedbeam.pipelines.runners.dataflow import DataflowJob


@dataclasses.dataclass(frozen=True)
class SubmittedRound:
    """A round that Dataflow has been given."""

    round: int
    uploads: int
    job: "DataflowJob"


def run_round(
    run: Location,
    round: int | None = None,
    updates: Location | None = None,
    options: BeamOptions = None,
    *,
    goal: int | None = None,
    deadline: float | None = None,
    exclude: Collection[str] = (),
    storage_options: StorageOptions = None,
    progress: Progress | None = None,
) -> RoundResult:
    """Runs the open round, and returns what it came to. It is safe to call again after a failure.

    Args:
        run: The run's path or URL.
        round: The round's number. If that round is committed, its result is returned.
        updates: A folder of uploads, in place of the run's own. It needs `round`.
        options: Beam's options.
        goal: The number of uploads to wait for.
        deadline: The seconds after the last commit from which the run's `min_clients` will do.
        exclude: The names of clients to leave out.
        storage_options: Arguments for the fsspec file system.
        progress: Called now and then with how many shards are folded, and how many there are.

    Raises:
        BudgetError: The round would pass the run's privacy budget.
        NotReadyError: The round has too few good uploads, or neither `goal` nor `deadline` is met.
        FedbeamError: Anything else went wrong, and the message says what to do.
    """
    launcher = Launcher(options)
    launcher.require_runnable(*(open_folder(each) for each in (run, updates) if each))
    begun = _begin(run, round, updates, exclude, storage_options, goal, deadline)
    return run_attempt(begun, launcher, progress) if isinstance(begun, Attempt) else begun


def submit_round(
    run: Location,
    round: int | None = None,
    updates: Location | None = None,
    options: BeamOptions = None,
    *,
    goal: int | None = None,
    deadline: float | None = None,
    exclude: Collection[str] = (),
    storage_options: StorageOptions = None,
) -> SubmittedRound | RoundResult:
    """Like `run_round`, but leaves the job to Dataflow, where it commits and publishes alone."""
    launcher = Launcher(options)
    if not launcher.is_dataflow:
        raise UsageError(
            "--no-wait needs --runner=DataflowRunner: any other job ends with this process."
        )
    launcher.require_reachable(*(open_folder(each) for each in (run, updates) if each))
    begun = _begin(run, round, updates, exclude, storage_options, goal, deadline)
    if not isinstance(begun, Attempt):
        return begun
    try:
        job = launcher.submit(
            RunRound(begun), name=f"round-{begun.round}", folders=[begun.run.folder, begun.uploads]
        )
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
    """Returns an attempt at the open round, for `fedbeam.transforms`. See `run_round`."""
    begun = _begin(run, round, updates, exclude, storage_options)
    if not isinstance(begun, Attempt):
        raise RoundError(f"Round {begun.round} of {run} is committed. Begin a later one.")
    return begun


def _begin(
    location: Location,
    round: int | None,
    updates: Location | None,
    exclude: Collection[str],
    storage_options: StorageOptions,
    goal: int | None = None,
    deadline: float | None = None,
) -> Attempt | RoundResult:
    """Lists the round's uploads and begins an attempt, unless the round is committed."""
    if updates is not None and round is None:
        raise UsageError(
            "--updates needs --round: without it, a retry would count the same uploads in the "
            "next round. Say which round they are for."
        )
    run = Run.open(location, storage_options)
    open_round, first = commits.open_round(run), run.info.first_round + 1
    round = open_round if round is None else round
    if round < first:
        raise UsageError(f"{run} has no round {round} to run: its first is round {first}.")
    if round > open_round:
        raise NotReadyError(
            f"Round {round} of {run} is not open yet. Run round {open_round} first."
        )
    try:
        while round == open_round:
            config = open_config(run, round)
            if config.task.noise:
                require_budget(run, round)
            folder = run.uploads(round) if updates is None else run.open_beside(updates)
            listing = list_uploads(folder)
            requests: list[Callable] = [run.config, functools.partial(run.inputs, round, config)]
            if updates is not None:
                check = functools.partial(lineage.require_uncounted, run, round, folder, listing)
                requests.append(check)
            newest, inputs, *_ = run.folder.together(*requests)
            if goal is not None or deadline is not None:
                require_due(run, round, listing, exclude, goal, deadline)
            if newest == config:  # Or else some uploads may be for the newer one.
                source = run.source_name(folder)
                return Attempt.begin(
                    run, round, source, listing, exclude, inputs=inputs, config=config
                )
    except FedbeamError:
        if not run.is_committed(round):  # Or else a rival was faster, and expired its uploads.
            raise
    return already_done(run, round)


def run_attempt(attempt: Attempt, launcher: Launcher, progress: Progress | None) -> RoundResult:
    """Runs the attempt's job, and returns the round's result, whichever attempt made it."""
    run, shards = attempt.run, attempt.counts.shards
    shown = progress and reporting(progress, attempt.count_folded_shards, shards)
    try:
        with shown or contextlib.nullcontext():
            workers = fold_workers(run, attempt.config, shards, passes_of(attempt))
            threads = launcher.threads_in_one_worker(workers)
            launcher.run(
                RunRound(attempt, threads),
                name=f"round-{attempt.round}",
                workers=1 if threads else workers,
                folders=[run.folder, attempt.uploads],
            )
    except FedbeamError as error:
        if not run.is_committed(attempt.round):
            noted = attempt.failure()
            has_ended = noted or launcher.is_direct or isinstance(error, UsageError)
            with contextlib.suppress(StorageError):
                # Once outputs are staged, their commit may still be on its way.
                if has_ended and not attempt.workspace.children("outputs"):
                    attempt.discard()
            if isinstance(noted or error, MissingFileError | NotReadyError) and changes.is_renewed(
                run, attempt.config
            ):
                raise NotReadyError(
                    f"A change to {run} set the uploads of round {attempt.round} aside while it "
                    "ran. Run it again when new ones have arrived."
                ) from None
            raise noted or error from error.__cause__
    if not launcher.is_direct and not run.is_committed(attempt.round):
        raise JobError(
            f"The job for round {attempt.round} of {run} ended without a commit. Check that its "
            "workers use the same storage as this machine, then run it again."
        )
    commit = commits.finish_publishing(run, attempt.round)
    if commit.attempt != attempt.id:
        attempt.discard()
        return already_done(run, attempt.round)
    result, _ = run.folder.together(
        lambda: round_result(run, commit, Expiry()), attempt.discard_rivals
    )
    return result


def already_done(run: Run, round: int) -> RoundResult:
    result = round_result(run, commits.finish_publishing(run, round))
    return dataclasses.replace(result, already_done=True)
