"""Recomputes past rounds, as one Beam job, and compares them with what was committed."""

import dataclasses

import apache_beam as beam

from fedbeam.errors import CorruptRunError
from fedbeam.pipelines.runners.launcher import Launcher, cores, fold_workers
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.pipelines.runners.progress import Progress, reporting
from fedbeam.runs import paths, records
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.history import Rounds, select_rounds
from fedbeam.runs.records import Commit
from fedbeam.runs.run import Run
from fedbeam.steps.replay import Replayer, RoundReplay
from fedbeam.steps.tasks import count_passes
from fedbeam.storage import Location, StorageOptions
from fedbeam.transforms.round import Aggregate, Spread

_ROUNDS_TO_FILL_A_CLUSTER = 100


@dataclasses.dataclass(frozen=True)
class ReplayResult:
    """What a replay found for each round."""

    rounds: list[RoundReplay]

    @property
    def ok(self) -> bool:
        """Whether no round differs. An expired one does not."""
        return all(each.status != "differs" for each in self.rounds)


def replay(
    run: Location,
    rounds: Rounds = None,
    options: BeamOptions = None,
    *,
    storage_options: StorageOptions = None,
    progress: Progress | None = None,
) -> ReplayResult:
    """Recomputes past rounds, and compares them with their commits. The run is left as it was.

    Args:
        run: The run's path or URL.
        rounds: Such as `3` or `"3-7"`; by default all.
        options: Beam's options.
        storage_options: Arguments for the fsspec file system.
        progress: Called now and then with how many rounds are done, and how many there are.

    Returns:
        What was found for each round. A round that differs raises no error.
    """
    launcher = Launcher(options)
    opened = Run.open(run, storage_options)
    # From a listing, since the search for the last commit stops at a lost one.
    known = paths.numbers(opened.folder.children(paths.ROUNDS))
    last = next((r for r in reversed(known) if _was_committed(opened, r)), opened.info.first_round)
    numbers = select_rounds(opened, rounds, range(opened.info.first_round + 1, last + 1))
    expiry = Expiry.read(opened)
    shard_counts, found, passes = {}, {}, 0
    for number in numbers:
        try:
            commit = _chained_commit(opened, number, last)
        except CorruptRunError as error:
            found[number] = RoundReplay(number, "differs", [f"Broken commit chain: {error}"])
            continue
        if not expiry.prevents_replay(number):
            shard_counts[number] = commit.counts.shards
            passes = max(passes, count_passes(commit.config, commit.counts.listed))
    recomputed = (
        _recompute(opened, shard_counts, passes, launcher, progress) if shard_counts else {}
    )
    expiry = Expiry.read(opened)  # An expiry may have run beside the job.
    for number in numbers:
        if number not in found:
            finding = recomputed.get(number)
            gone = finding is None or (finding.causes and expiry.prevents_replay(number))
            found[number] = RoundReplay(number, "expired") if gone else recomputed[number]
    return ReplayResult([found[number] for number in numbers])


def _was_committed(run: Run, round: int) -> bool:
    return run.is_committed(round) or run.folder.exists(paths.published(round, paths.METRICS))


def _chained_commit(run: Run, round: int, last: int) -> Commit:
    """Returns a commit, after checking its links to the one before and the one after."""
    first = run.info.first_round
    for number in range(round if round > first + 1 else first, min(round + 1, last) + 1):
        try:
            commit = run.commit(number)
        except CorruptRunError:
            if number > round:  # That round reports it.
                continue
            raise
        before = run.folder.read(paths.RUN) if number == first else run.commit_bytes(number - 1)
        if commit.previous_sha256 != records.sha256(before):
            earlier = paths.RUN if number == first else paths.commit(number - 1)
            raise records.damaged(run.folder.locate(earlier))
    return run.commit(round)


def _recompute(
    run: Run,
    shard_counts: dict[int, int],
    passes: int,
    launcher: Launcher,
    progress: Progress | None,
) -> dict[int, RoundReplay]:
    numbers = list(shard_counts)
    with launcher.scratch(run, numbers[-1]) as scratch:
        replayer = Replayer(run, scratch)
        # Spreading the shards keeps every round's partials until the last is folded. That is only
        # worth it while there are too few rounds to keep the workers busy.
        many = len(numbers) > (2 * cores() if launcher.is_direct else _ROUNDS_TO_FILL_A_CLUSTER)
        if many:
            shards = "Rounds" >> Spread(numbers) | "Shards" >> beam.Map(replayer.shards)
        else:
            shards = "Shards" >> Spread([each for n in numbers for each in replayer.shards(n)])
        aggregate = Aggregate(whole_rounds=True) if many else Aggregate(passes=passes)
        job = shards | aggregate | "Compare" >> beam.Map(replayer.compare)
        with reporting(progress, replayer.count_finished, len(numbers)):
            workers = fold_workers(run, run.config(), sum(shard_counts.values()), passes)
            launcher.run(
                job,
                name=f"replay-{numbers[0]}-{numbers[-1]}",
                workers=workers,
                folders=[run.folder],
            )
        return {number: replayer.result(number) for number in numbers}
