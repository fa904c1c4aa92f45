"""Starts a new run from the state before a round, and may redo that round without some clients."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator

from fedbeam import checkpoints
from fedbeam.checkpoints.tensors import distance
from fedbeam.engine.check import plan_noise
from fedbeam.engine.screening import Screen, checksum
from fedbeam.errors import CorruptRunError, DataError, FedbeamError, RunError
from fedbeam.pipelines.round import begin_attempt, run_attempt
from fedbeam.pipelines.runners.launcher import Launcher
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.pipelines.runners.progress import Progress
from fedbeam.runs import commits, paths
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.history import RoundResult, read_shards, select_rounds
from fedbeam.runs.records import Commit, Fingerprints, Parent
from fedbeam.runs.run import Run, run_folder
from fedbeam.runs.uploads import cut_into_shards
from fedbeam.steps.init import create_run
from fedbeam.steps.tasks import load_aggregation, load_plan
from fedbeam.storage import Folder, Listing, Location, StorageOptions

_COPY_BATCH_BYTES = 64 << 20
_COPY_BATCH_FILES = 1024


@dataclasses.dataclass(frozen=True)
class ForkResult:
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
    """The new run needs nothing of the old one, and its first round has the number `round`."""
    launcher = Launcher(options)
    parent = Run.open(run, storage_options)
    folder = run_folder(parent.open_beside(new))
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    _check(parent, folder, round, redo=bool(exclude))
    state = _read_state(parent, round)
    origin = round - 1, Parent(str(parent), parent.info.id)
    if not exclude:
        create_run(folder, parent.config(), load_plan(parent), state, *origin)
        return ForkResult(str(folder), round)

    commit, source = parent.commit(round), paths.uploads(round)
    launcher.require_runnable(folder)
    listing, kept = _choose_uploads(parent, commit, exclude)
    try:
        _copy_uploads(parent, commit, kept, folder / source)
    except FedbeamError:
        folder.delete(source, kept)
        raise
    child = create_run(folder, parent.config(), load_plan(parent), state, *origin)
    # With the whole listing, so that the others keep their shards and add up as they did.
    attempt = begin_attempt(child, round, source, listing, left_out=listing.keys() - kept.keys())
    redone = run_attempt(attempt, launcher, progress)
    return ForkResult(str(folder), round + 1, redone, _distance(parent, commit, child, redone))


def _check(parent: Run, folder: Folder, round: int, redo: bool) -> None:
    first = parent.info.first_round + 1
    # Not the search for the last commit: a fork is how to get out from behind a lost one.
    if round < first or not parent.is_committed(round if redo else round - 1):
        select_rounds(parent, round, range(first, parent.last_round() + (1 if redo else 2)))
    plan = load_plan(parent)
    commits.require_free(folder, plan.data)
    if parent.folder.relative_path(folder) is not None:
        raise RunError(f"{folder} lies inside the run {parent}. Put the fork beside it.")
    if plan_noise(plan).in_state:
        raise RunError(
            f"The plan of {parent} keeps its noise seed in its state, so a fork would draw the "
            "parent's noise again, and the two models' difference would have none. Start a new "
            "run, with a new seed, from the exported weights."
        )
    if redo and parent.config().plan.noise:
        raise RunError(
            f"The plan of {parent} adds noise. A second release from round {round}'s uploads would "
            "spend their privacy twice, and the same noise would expose the excluded client. "
            "Fork without --exclude, and collect new uploads."
        )
    expiry = Expiry.read(parent)
    if round - 1 <= expiry.savepoints or (redo and round <= expiry.uploads):
        earliest = max(expiry.savepoints + 2, expiry.uploads + 1 if redo else 0)
        raise RunError(
            f"What round {round} of {parent} needs has expired. Fork at round {earliest} or later."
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


def _choose_uploads(run: Run, commit: Commit, exclude: list[str]) -> tuple[Listing, Fingerprints]:
    """Returns the round's listing, and its accepted uploads less the excluded ones."""
    listing: Listing = {}
    accepted: Fingerprints = {}
    for shard, verdicts in read_shards(run, commit):
        listing |= dict.fromkeys(shard.excluded) | shard.uploads
        accepted |= verdicts.accepted(shard)
    others = {path for shard in cut_into_shards(listing, exclude, None) for path in shard.uploads}
    kept = {path: receipt for path, receipt in accepted.items() if path in others}
    if len(kept) < (needed := run.config().settings.min_clients):
        raise RunError(
            f"Without those clients round {commit.round} has {len(kept)} good uploads, and the run "
            f"needs {needed}. Exclude fewer, or fork without --exclude."
        )
    return listing, kept


def _copy_uploads(run: Run, commit: Commit, uploads: Fingerprints, target: Folder) -> None:
    batch: dict[str, bytes] = {}
    size = 0
    for path, data in _read_unchanged(run, commit, uploads):
        batch[path], size = data, size + len(data)
        if size >= _COPY_BATCH_BYTES or len(batch) >= _COPY_BATCH_FILES:
            target.write_all(batch)
            batch, size = {}, 0
    target.write_all(batch)


def _read_unchanged(run: Run, commit: Commit, uploads: Fingerprints) -> Iterator[tuple[str, bytes]]:
    folder, aggregation = run.resolve(commit.uploads), load_aggregation(run, commit.inputs)
    screen = Screen(aggregation)
    sizes = {path: size for path, (size, _) in uploads.items()}
    for path, data in zip(uploads, folder.read_each(sizes, aggregation.upload_limit), strict=True):
        with contextlib.suppress(DataError):
            if data and (len(data), checksum(data, screen.open(data))) == uploads[path]:
                yield path, bytes(data)
                continue
        raise CorruptRunError(
            f"The upload {folder.locate(path)} changed after it was counted. "
            "Restore it from a backup, or exclude it too."
        )


def _distance(parent: Run, commit: Commit, child: Run, redone: RoundResult) -> float | None:
    with contextlib.suppress(DataError, CorruptRunError):
        old = checkpoints.decode(parent.read_output(commit, paths.SAVEPOINT))
        new = checkpoints.decode(child.read_output(redone.commit, paths.SAVEPOINT))
        return distance(old, new)
    return None
