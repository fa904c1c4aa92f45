"""Where a run stands: its rounds, and what became of each upload."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from fedbeam.errors import CorruptRunError, StorageError, UsageError
from fedbeam.privacy.accounting import Total
from fedbeam.reporting.concerns import Concern, find_stall, list_concerns
from fedbeam.runs.changes import PastChange, list_changes
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.evaluations import Evaluation, list_evaluations, read_evaluation
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.history import (
    RoundResult,
    committed_rounds,
    late_uploads,
    read_late_counts,
    read_shards,
    round_result,
    select_rounds,
)
from fedbeam.runs.records import Commit, RunInfo
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import client_name, clients_in, count_clients, list_waiting
from fedbeam.steps.spending import read_total
from fedbeam.storage import Location, StorageOptions, map_on_threads

if TYPE_CHECKING:
    from fedbeam.reporting.results import LargestGroups

_Key = TypeVar("_Key")
_Record = TypeVar("_Record")

_REQUESTS = 32
_BATCH = 4 * _REQUESTS
_RECENT_ROUNDS = 20
# Finding a round's late uploads takes a listing of all its uploads.
_MOST_UPLOADS_LISTED = 100_000
_EXAMPLES = 3
_GROUPS_SHOWN = 10


@dataclasses.dataclass
class Rejections:
    """The uploads that were rejected for one reason."""

    reason: str
    count: int = 0
    last_round: int = 0
    clients: list[str] = dataclasses.field(default_factory=list)
    """A few of the clients that were rejected last."""


@dataclasses.dataclass(frozen=True)
class Status:
    """A run's rounds, its signs of trouble and its open round."""

    info: RunInfo
    config: RoundConfig
    """The open round's task and settings."""
    round: int
    """The last committed round."""
    waiting: int
    """How many clients the open round would use if it began now."""
    opened_at: str
    """When the last commit opened the next round."""
    rounds: list[RoundResult]
    late: dict[int, int | None]
    """Each round's number of late uploads; `None` where they were not counted."""
    rejections: list[Rejections]
    concerns: list[Concern]
    evaluations: list[Evaluation]
    results: list["LargestGroups"]
    """For analytics, the largest groups of each of the last round's tables."""
    privacy: Total | None
    """`None` for a run with no noise."""
    changes: list[PastChange]


def status(
    run: Location,
    *,
    all: bool = False,
    round: int | None = None,
    outliers: bool = False,
    storage_options: StorageOptions = None,
) -> Any:
    """Returns where a run stands, or what became of one round's uploads.

    Args:
        run: The run's folder, as a path or URL.
        all: Whether to read every round and evaluation, and not only the last 20 of each.
        round: A committed round or the open one, whose uploads to list.
        outliers: Whether to read that round's uploads again, and find those that stand out.
        storage_options: Arguments for the run's fsspec file system.

    Returns:
        A `Status`. With `round`, its `RoundUploads`; and with `outliers` too, its `Outliers`.

    Raises:
        RunError: The folder is no run, or one of its records is damaged.
    """
    if round is None and outliers:
        raise UsageError("--outliers compares the uploads of one round. Add --round N.")
    if round is None:
        return _run_status(run, all, storage_options)
    if not outliers:
        return round_uploads(run, round, storage_options=storage_options)
    from fedbeam.reporting.outliers import find_outliers  # Only this needs the engine.

    return find_outliers(run, round, storage_options=storage_options)


def _run_status(run: Location, all: bool, storage_options: StorageOptions) -> Status:
    opened = Run.open(run, storage_options)
    committed = committed_rounds(opened)
    rounds = list(read_results(opened, committed if all else committed[-_RECENT_ROUNDS:]))
    tally = RejectionTally()
    for result in rounds:
        tally.add(result)
    evaluations = read_evaluations(opened, None if all else _RECENT_ROUNDS)
    commits = [result.commit for result in rounds] or [opened.head()]
    return Status(
        info=opened.info,
        config=opened.config(),
        round=committed.stop - 1,
        waiting=count_clients(list_waiting(opened, committed.stop)),
        opened_at=commits[-1].committed_at,
        rounds=rounds,
        late=_count_late(opened, rounds, all),
        rejections=tally.commonest_first(),
        concerns=[*list_concerns(opened, rounds, evaluations), *find_stall(opened, commits)],
        evaluations=evaluations,
        results=read_largest_groups(opened, rounds, _GROUPS_SHOWN),
        privacy=read_total(opened, commits[-1]),
        changes=list_changes(opened),
    )


def read_largest_groups(
    run: Run, rounds: Sequence[RoundResult], count: int
) -> list["LargestGroups"]:
    """Returns the largest groups of the last of these rounds, if it is one of analytics."""
    if not (rounds and rounds[-1].commit.config.task.analytics):
        return []
    from fedbeam.reporting.results import largest_groups  # It imports Arrow.

    return largest_groups(run, rounds[-1].round, count)


def _quick_to_list(commits: Sequence[Commit]) -> Iterator[Commit]:
    """Yields the last commit, and as many before it as fit the limit on listing."""
    listed = 0
    for commit in reversed(commits):
        if listed and listed + commit.counts.listed > _MOST_UPLOADS_LISTED:
            return
        listed += commit.counts.listed
        yield commit


def _count_late(run: Run, rounds: Sequence[RoundResult], all: bool) -> dict[int, int | None]:
    """Returns each round's number of late uploads, or `None` where they were not counted."""
    kept = [result.commit for result in rounds if result.rejected is not None]
    counts = read_late_counts(run) if len(kept) < len(rounds) else {}  # `expire` stored these.
    searched = kept if all else list(_quick_to_list(kept))
    found = read_many(run, lambda commit: _find_late(run, commit), searched)
    for commit, late in zip(searched, found, strict=True):
        if late is not None:
            counts[commit.round] = sum(map(clients_in, late))
    return {result.round: counts.get(result.round) for result in rounds}


@dataclasses.dataclass(frozen=True, slots=True)
class Upload:
    """What became of one upload."""

    client: str
    verdict: Literal["accepted", "left out", "rejected", "excluded", "duplicate", "late", "waiting"]
    bytes: int | None = None
    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class RoundUploads:
    """The uploads of one round."""

    round: int
    result: RoundResult | None
    """`None` for the open round."""
    uploads: list[Upload] | None
    """`None` once they have expired."""


def round_uploads(
    run: Location, round: int, *, storage_options: StorageOptions = None
) -> RoundUploads:
    """Lists the uploads of a committed round, or of the open one."""
    opened = Run.open(run, storage_options)
    committed = committed_rounds(opened)
    select_rounds(opened, round, range(committed.start, committed.stop + 1))
    if round not in committed:
        waiting = sorted(list_waiting(opened, round, versions=True).items())
        uploads = [Upload(client_name(path), "waiting", version[0]) for path, version in waiting]
        return RoundUploads(round, None, uploads)
    result = round_result(opened, opened.commit(round))
    expired = result.rejected is None
    return RoundUploads(
        round, result, None if expired else list(_list_verdicts(opened, result.commit))
    )


def _find_late(run: Run, commit: Commit) -> list[str] | None:
    """Returns a round's late uploads, or `None` if they have expired or are out of reach."""
    try:
        return late_uploads(run, commit)
    except StorageError:
        if run.folder.relative_path(run.resolve(commit.uploads)) is None:
            return None
        raise
    except CorruptRunError:
        if commit.round <= Expiry.read(run).uploads:
            return None
        raise


def _list_verdicts(run: Run, commit: Commit) -> Iterator[Upload]:
    left_out = set(run.record(commit).left_out if commit.counts.left_out else ())
    for listing, verdicts in read_shards(run, commit):
        for path, size in zip(listing.uploads, verdicts.sizes, strict=True):
            client, reason = client_name(path), verdicts.reasons.get(path)
            if client in left_out:
                yield Upload(client, "left out", size, "Krum found it far from the others")
            else:
                yield Upload(client, "rejected" if reason else "accepted", size, reason)
        yield from (Upload(client_name(path), "excluded") for path in listing.excluded)
        for path in listing.duplicates:
            yield Upload(client_name(path), "duplicate", reason=f"{path} is its second file")
    yield from (Upload(client_name(path), "late") for path in _find_late(run, commit) or ())


class RejectionTally:
    """Groups the rejections of many rounds by reason."""

    def __init__(self) -> None:
        self._groups: dict[str, Rejections] = {}

    def add(self, result: RoundResult) -> None:
        """Adds a round's rejections. Rounds must come in order."""
        for client, reason in (result.rejected or {}).items():
            group = self._groups.setdefault(reason, Rejections(reason))
            group.count, group.last_round = group.count + 1, result.round
            if client not in group.clients:
                group.clients = [*group.clients, client][-_EXAMPLES:]

    def commonest_first(self) -> list[Rejections]:
        return sorted(self._groups.values(), key=lambda group: (-group.count, group.reason))


def read_many(run: Run, read: Callable[[_Key], _Record], keys: Sequence[_Key]) -> Iterator[_Record]:
    """Yields each key's record, in order. A bucket is asked for many at once, as it is slow."""
    threads = 1 if run.folder.is_local else _REQUESTS
    for start in range(0, len(keys), _BATCH):
        yield from map_on_threads(read, keys[start : start + _BATCH], threads)


def read_results(run: Run, rounds: range) -> Iterator[RoundResult]:
    expiry = Expiry.read(run)
    return read_many(run, lambda round: round_result(run, run.commit(round), expiry), rounds)


def read_evaluations(run: Run, most: int | None = None) -> list[Evaluation]:
    """Returns the `most` evaluations of the latest rounds, by default all."""
    keys = list_evaluations(run)[-most if most else 0 :]
    return list(read_many(run, lambda key: read_evaluation(run, *key), keys))
