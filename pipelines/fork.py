"""Starts a new run from the state before a round, and may redo that round without some clients."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection

from fedbeam.checkpoints.tensors import distance
from fedbeam.engine.aggregators.robust import RobustAggregator
from fedbeam.errors import CorruptRunError, DataError, RunError
from fedbeam.formats.update import read_tensors
from fedbeam.pipelines.round import already_done, run_attempt
from fedbeam.pipelines.runners.launcher import Launcher
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.pipelines.runners.progress import Progress
from fedbeam.runs import commits, paths
from fedbeam.runs.attempts import Attempt
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.history import RoundResult, read_shards, select_rounds
from fedbeam.runs.records import Commit, Fingerprints, Parent
from fedbeam.runs.run import Run, run_folder
from fedbeam.runs.uploads import count_clients, cut_into_shards
from fedbeam.steps import spending
from fedbeam.steps.rereading import reread
from fedbeam.steps.round import open_config
from fedbeam.steps.settings import FOR_NOISE
from fedbeam.steps.tasks import library_versions, load_server_step, load_task, read_cohort_keys
from fedbeam.storage import Folder, Listing, Location, StorageOptions

_COPY_BATCH_BYTES = 64 << 20
_COPY_BATCH_FILES = 1024


@dataclasses.dataclass(frozen=True)
class ForkResult:
    """Where a fork is, and what redoing its first round came to."""

    run: str
    open_round: int
    redone: RoundResult | None = None
    distance: float | None = None
    """The L2 distance between the redone round's model and the parent's."""


def fork(
    run: Location,
    new: Location,
    round: int,
    exclude: Collection[str] = (),
    options: BeamOptions = None,
    *,
    storage_options: StorageOptions = None,
    progress: Progress | None = None,
) -> ForkResult:
    """Starts a new run from the state before a round. The new run needs nothing of the old one.

    After an interruption, the same call finishes the fork.

    Args:
        run: The parent's path or URL.
        new: The new run's.
        round: The new run's first round.
        exclude: Clients without whom that round is redone, from a copy of the others' uploads.
        options: Beam's options, for that round.
        storage_options: Arguments for the fsspec file system.
        progress: As for `run_round`.

    Raises:
        RunError: `new` holds another run, the round has expired, or the fork would undo noise.
    """
    launcher = Launcher(options)
    parent = Run.open(run, storage_options)
    folder = run_folder(parent.open_beside(new))
    _check(parent, folder, round, redo=bool(exclude))
    then = _config_at(parent, round)
    _require_fresh_noise(parent, then)
    config = _with_current_budget(then, parent.config())
    child = _earlier_try(parent, folder, round)
    if child is None:
        if folder.exists(paths.RUN):
            raise commits.already_a_run(folder)
        commits.require_free(folder, config)
    files = _read_state(parent, round)
    files |= {name: parent.read_task(name, then) for name in (paths.PLAN, paths.CLIENT_PLAN)}
    versions = library_versions(load_server_step(parent, then))
    origin = Parent(str(parent), parent.info.id)
    spent = None
    if config.task.noise and child is None:
        event = spending.next_event(load_task(parent, then, round, None), files)
        spent = spending.inherit(parent, config, event, folder, round - 1)
    create = functools.partial(
        commits.create_run, folder, config, files, versions, round - 1, origin, spent
    )
    if not exclude:
        child = child or create()
        if commits.open_round(child) != round:
            raise commits.already_a_run(folder)
        return ForkResult(str(folder), round)

    commit = parent.commit(round)
    launcher.require_runnable(folder)
    listing, kept = _choose_uploads(parent, commit, exclude)
    if child is None or commits.open_round(child) == round:
        _copy_uploads(parent, commit, kept, folder / paths.uploads(round))
        child = child or create()
        for path in kept if commit.config.is_masked else ():
            keys = read_cohort_keys(parent, round, path) or b""
            child.folder.write(paths.cohort_keys(round, path), keys)
        # With the whole listing, so that the others keep their shards and add up as they did.
        left_out = listing.keys() - kept.keys()
        attempt = Attempt.begin(child, round, paths.uploads(round), listing, left_out=left_out)
        redone = run_attempt(attempt, launcher, progress)
    else:
        redone = already_done(child, round)
        used = {path for shard, _ in read_shards(child, redone.commit) for path in shard.uploads}
        if used != kept.keys():
            raise commits.already_a_run(folder)
    return ForkResult(str(folder), round + 1, redone, _distance(parent, commit, child, redone))


def _config_at(parent: Run, round: int) -> RoundConfig:
    """Returns the config that a round ran under, or that the open one would."""
    if not parent.is_committed(round):
        return open_config(parent, round)
    try:
        config = parent.commit(round).config
    except CorruptRunError:  # This round's commit may be the damaged one.
        config = parent.commit(round - 1).config
    return config if config.revision else parent.first_config


def _with_current_budget(then: RoundConfig, now: RoundConfig) -> RoundConfig:
    """Returns a fork's first config: that of its round, but with the parent's current budget."""
    limits = {name: getattr(now.settings, name) for name in FOR_NOISE if then.task.noise}
    return RoundConfig(then.task, dataclasses.replace(then.settings, **limits))


def _earlier_try(parent: Run, folder: Folder, round: int) -> Run | None:
    """Returns the run in the folder, if it is this same fork and has not gone on."""
    if not folder.exists(paths.RUN):
        return None
    child = Run.open(folder)
    origin = child.info.parent and child.info.parent.id, child.info.first_round
    return child if origin == (parent.info.id, round - 1) and child.last_round() <= round else None


def _check(parent: Run, folder: Folder, round: int, redo: bool) -> None:
    first = parent.info.first_round + 1
    # `last_round` raises if a later commit is lost, and forking is the remedy for that.
    if round < first or not parent.is_committed(round if redo else round - 1):
        select_rounds(parent, round, range(first, parent.last_round() + (1 if redo else 2)))
    if parent.folder.relative_path(folder):
        raise RunError(f"{folder} lies inside the run {parent}. Put the fork beside it.")
    if redo and parent.commit(round).config.task.noise:
        raise RunError(
            f"The run {parent} adds noise. A second release from round {round}'s uploads would "
            "spend their privacy twice, and the same noise would expose the excluded client. "
            "Fork without --exclude, and collect new uploads."
        )
    expiry = Expiry.read(parent)
    if round - 1 <= expiry.savepoints or (redo and round <= expiry.uploads):
        earliest = max(expiry.savepoints + 2, expiry.uploads + 1 if redo else 0)
        raise RunError(
            f"What round {round} of {parent} needs has expired. Fork at round {earliest} or later."
        )


def _require_fresh_noise(parent: Run, then: RoundConfig) -> None:
    if any(load_server_step(parent, each).keeps_seed_in_state for each in (then, parent.config())):
        raise RunError(
            f"The plan of {parent} keeps its noise seed in its state, so a fork would draw the "
            "parent's noise again, and the two models' difference would have none. Start a new "
            "run, with a new seed, from the exported weights."
        )


def _read_state(parent: Run, round: int) -> dict[str, bytes]:
    before = parent.commit(round - 1)
    start = None
    with contextlib.suppress(CorruptRunError):  # This round's commit may be the damaged one.
        start = parent.inputs(round)
    if start and start.imported:
        return {name: parent.read(file) for name, file in start.files.items()}
    return {
        name: parent.read_output(before, name) for name in before.outputs if paths.is_state(name)
    }


def _choose_uploads(
    run: Run, commit: Commit, exclude: Collection[str]
) -> tuple[Listing, Fingerprints]:
    """Returns the round's listing, and its accepted uploads less the excluded ones."""
    listing: Listing = {}
    accepted: Fingerprints = {}
    for shard, verdicts in read_shards(run, commit):
        listing |= dict.fromkeys(shard.excluded) | shard.uploads
        accepted |= verdicts.accepted(shard)
    others = {path for shard in cut_into_shards(listing, exclude, None) for path in shard.uploads}
    kept = {path: fingerprint for path, fingerprint in accepted.items() if path in others}
    count = count_clients(kept)
    if shortage := _explain_shortage(run, commit, count):
        raise RunError(
            f"Without those clients round {commit.round} has {count} good uploads. {shortage}. "
            "Exclude fewer, or fork without --exclude."
        )
    removed, fewest = count_clients(accepted) - count, run.config().settings.min_clients
    if commit.config.is_masked and 0 < removed < fewest:
        raise RunError(
            f"Subtracting the fork from round {commit.round} would expose the total of {removed} "
            f"devices, and the run promises {fewest}. Exclude more cohorts, or fork without any."
        )
    return listing, kept


def _explain_shortage(run: Run, commit: Commit, count: int) -> str | None:
    """Returns why a round cannot be redone with so few uploads, or `None` if it can."""
    if count < (needed := commit.config.settings.min_clients):
        return f"The run needs {needed}"
    aggregator = load_task(run, commit.config, commit.round, None).aggregator
    return aggregator.explain_shortage(count) if isinstance(aggregator, RobustAggregator) else None


def _copy_uploads(run: Run, commit: Commit, uploads: Fingerprints, target: Folder) -> None:
    source, task = run.resolve(commit.uploads), load_task(run, commit.config, commit.round, None)
    missing, batch, size = dict(uploads), {}, 0
    for path, content, _ in reread(task, source, uploads):
        batch[path], size = bytes(content), size + len(content)
        del missing[path]
        if size >= _COPY_BATCH_BYTES or len(batch) >= _COPY_BATCH_FILES:
            target.write_all(batch)
            batch, size = {}, 0
    if missing:
        target.delete("", uploads)
        raise CorruptRunError(
            f"The upload {source.locate(next(iter(missing)))} changed after it was counted, or "
            "is gone. Restore it from a backup, or exclude it too."
        )
    target.write_all(batch)


def _distance(parent: Run, commit: Commit, child: Run, redone: RoundResult) -> float | None:
    with contextlib.suppress(DataError, CorruptRunError):
        old = read_tensors(parent.read_output(commit, paths.SAVEPOINT))
        new = read_tensors(child.read_output(redone.commit, paths.SAVEPOINT))
        return distance(old, new)
    return None
