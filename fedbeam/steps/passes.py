"""The further passes that some aggregators make between the fold and the merge.

A pass only stores results ahead of time, on many workers. The merge computes any that it finds
missing, so a job with fewer passes, or a piece that failed, gives the same bytes.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence

from fedbeam.engine.aggregators import UploadsChanged
from fedbeam.errors import FedbeamError
from fedbeam.runs.attempts import FoldedRound, Partial
from fedbeam.steps.tasks import load_task

_MAX_BATCHES = 256


@dataclasses.dataclass(frozen=True)
class Batch:
    """One worker's share of a pass: every `of`-th piece, from the `first` on."""

    folded: FoldedRound
    number: int
    first: int
    of: int

    def run(self) -> None:
        with _left_to_the_merge():
            for piece in _pieces(self.folded, self.number)[self.first :: self.of]:
                piece()


def share_pass(partials: Sequence[Partial], number: int) -> Iterable[Batch]:
    """Returns the batches of a round's pass; none if the round has no such pass, or must fail."""
    folded, count = FoldedRound.of(partials), 0
    is_ready = folded.count >= folded.attempt.config.settings.min_clients
    if is_ready and not any(partial.error or partial.overflowed for partial in partials):
        with _left_to_the_merge():
            count = min(len(_pieces(folded, number)), _MAX_BATCHES)
    return [Batch(FoldedRound.of(partials), number, first, count) for first in range(count)]


def _pieces(folded: FoldedRound, number: int) -> Sequence[Callable[[], object]]:
    attempt = folded.attempt
    passes = load_task(attempt.run, attempt.config, attempt.round, attempt.inputs).passes
    return passes[number](folded) if number < len(passes) else ()


def _left_to_the_merge() -> contextlib.suppress:
    """The merge meets the same trouble, and is the one step that can mend or report it."""
    return contextlib.suppress(FedbeamError, UploadsChanged)
