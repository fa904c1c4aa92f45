"""When the open round counts as stalled, and the note that a driver leaves of it for `status`."""

import datetime
import itertools
import statistics
from collections.abc import Sequence

from fedbeam.errors import CorruptRunError, MissingFileError
from fedbeam.runs import paths, records
from fedbeam.runs.records import Commit
from fedbeam.runs.run import Run

ROUNDS_COMPARED = 10
SHORTEST_STALL = 600.0

_FACTOR = 10
_UNITS = (("days", 86400), ("h", 3600), ("min", 60))


def write_stall(run: Run, round: int) -> None:
    run.folder.write(paths.STALL, records.dump({"round": round}), durable=False)


def read_stall(run: Run) -> int | None:
    """Returns the last round that a driver found stalled, if there is one."""
    try:
        return records.load(run.folder.read(paths.STALL), dict, paths.STALL).get("round")
    except (MissingFileError, CorruptRunError):  # It is only a hint.
        return None


def commit_time(commit: Commit) -> float:
    """Returns when a commit opened the next round, in seconds since the epoch."""
    return datetime.datetime.fromisoformat(commit.committed_at).timestamp()


def stall_age(commit_times: Sequence[float]) -> float:
    """Returns the age at which a round has stalled: ten times the usual, or ten minutes."""
    gaps = [after - before for before, after in itertools.pairwise(commit_times)]
    return max(_FACTOR * statistics.median(gaps[-ROUNDS_COMPARED:] or [0]), SHORTEST_STALL)


def spell_duration(seconds: float) -> str:
    unit, size = next((each for each in _UNITS if seconds >= 2 * each[1]), ("s", 1))
    return f"{seconds / size:,.0f} {unit}"
