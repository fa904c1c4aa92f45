"""Where a run stands."""

import dataclasses
from collections.abc import Iterator, Sequence

from fedbeam.reporting.health import Concern, Rejections, RejectionTally, find_concerns
from fedbeam.reporting.reading import committed_rounds, read_evaluations, read_many
from fedbeam.reporting.uploads import find_late
from fedbeam.runs import paths
from fedbeam.runs.evaluations import Evaluation
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.history import RoundResult, round_result
from fedbeam.runs.records import Commit, RunInfo
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import count_clients, list_uploads
from fedbeam.storage import Location, StorageOptions

_RECENT_ROUNDS = 20
# Finding a round's late uploads takes a listing of all its uploads.
_MOST_UPLOADS_LISTED = 100_000


@dataclasses.dataclass(frozen=True)
class Status:
    info: RunInfo
    round: int
    """The last committed one."""
    waiting: int
    """The clients that have uploaded to the open round."""
    rounds: list[RoundResult]
    late: dict[int, int | None]
    """By round; `None` where they have expired, or were not counted."""
    rejections: list[Rejections]
    concerns: list[Concern]
    evaluations: list[Evaluation]


def status(run: Location, *, all: bool = False, storage_options: StorageOptions = None) -> Status:
    """The last 20 rounds and evaluations, or all."""
    opened = Run.open(run, storage_options)
    committed, expiry = committed_rounds(opened), Expiry.read(opened)
    rounds = list(
        read_many(
            opened,
            lambda round: round_result(opened, opened.commit(round), expiry),
            committed if all else committed[-_RECENT_ROUNDS:],
        )
    )
    tally = RejectionTally()
    for result in rounds:
        tally.add(result)
    kept = [result.commit for result in rounds if result.rejected is not None]
    counted = kept if all else list(_quick_to_list(kept))
    late: dict[int, int | None] = dict.fromkeys(result.round for result in rounds)
    late.update(read_many(opened, lambda commit: _count_late(opened, commit), counted))
    open_uploads = list_uploads(opened.folder / paths.uploads(committed.stop))
    return Status(
        info=opened.info,
        round=committed.stop - 1,
        waiting=count_clients(open_uploads),
        rounds=rounds,
        late=late,
        rejections=tally.commonest_first(),
        concerns=list(find_concerns(rounds)),
        evaluations=read_evaluations(opened, None if all else _RECENT_ROUNDS),
    )


def _quick_to_list(commits: Sequence[Commit]) -> Iterator[Commit]:
    """The last round, and as many before it as fit the limit."""
    listed = 0
    for commit in reversed(commits):
        if listed and listed + commit.counts.listed > _MOST_UPLOADS_LISTED:
            return
        listed += commit.counts.listed
        yield commit


def _count_late(run: Run, commit: Commit) -> tuple[int, int | None]:
    late = find_late(run, commit)
    return commit.round, None if late is None else len(late)
