"""Where a run stands."""

import dataclasses

from fedbeam.ledger.expiry import Expiry
from fedbeam.ledger.history import RoundResult, late_uploads, round_result
from fedbeam.ledger.run import Run
from fedbeam.storage import Location, StorageOptions

_RECENT_ROUNDS = 20


@dataclasses.dataclass(frozen=True)
class Status:
    round: int
    """The last committed one."""
    rounds: list[RoundResult]
    late: dict[int, int | None]


def status(run: Location, *, all: bool = False, storage_options: StorageOptions = None) -> Status:
    """The last 20 rounds, or all."""
    opened = Run.open(run, storage_options)
    last, expiry = opened.last_round(), Expiry.read(opened)
    numbers = range(opened.info.first_round + 1, last + 1)
    commits = [opened.commit(n) for n in (numbers if all else numbers[-_RECENT_ROUNDS:])]
    return Status(
        round=last,
        rounds=[round_result(opened, commit, expiry) for commit in commits],
        late={
            c.round: len(late_uploads(opened, c)) if c.round > expiry.uploads else None
            for c in commits
        },
    )
