"""The savepoints of past rounds."""

from collections.abc import Iterable

from fedbeam.errors import RunError
from fedbeam.ledger import paths
from fedbeam.ledger.expiry import Expiry
from fedbeam.ledger.ranges import select_rounds
from fedbeam.ledger.run import Run


def select_savepoints(run: Run, wanted: str | int | Iterable[int] | None) -> list[int]:
    """The rounds that a user means, by default the last. The initial state counts as one."""
    last, expired = run.last_round(), Expiry.read(run).savepoints
    available = range(run.info.first_round, last + 1)
    rounds = select_rounds(run, last if wanted is None else wanted, available)
    if rounds and rounds[0] <= expired:
        raise RunError(
            f"The savepoint of round {rounds[0]} of {run} has expired. "
            f"Choose round {expired + 1} or a later one."
        )
    return rounds


def read_savepoint(run: Run, round: int) -> bytes:
    return run.read_output(run.commit(round), paths.SAVEPOINT)
