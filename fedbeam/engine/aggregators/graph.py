"""The graph path: a V1 plan's own graph adds the updates that are no plain sums."""

import contextlib
from collections.abc import Collection, Iterator

from fedbeam.checkpoints import Tensors
from fedbeam.checkpoints.tensors import newly_non_finite
from fedbeam.engine.aggregation import Aggregation
from fedbeam.engine.aggregators import Fold, RetryShard
from fedbeam.engine.aggregators.sums import SumAggregator, Sums, peak
from fedbeam.engine.plans.v1 import ShardSession, V1Plan
from fedbeam.errors import DataError, GraphError
from fedbeam.formats.update import Update
from fedbeam.privacy.seeds import Seed


class GraphAggregator(SumAggregator):
    """Folds with the plan's graph. NumPy also adds the secure inputs, and detects overflows."""

    def __init__(self, plan: V1Plan, aggregation: Aggregation) -> None:
        super().__init__(aggregation)
        self._plan = plan

    @contextlib.contextmanager
    def fold(self, seed: Seed, careful: bool) -> Iterator[Fold]:
        with self._plan.shard_session(seed) as session:
            yield _GraphFold(self._aggregation, session, careful)

    def try_alone(self, update: Update) -> Tensors:
        """Returns what the graph's accumulators hold with this update alone.

        Raises:
            DataError: The graph raises, or an accumulator becomes NaN or infinite.
        """
        with self._plan.shard_session(Seed.draw()) as session:
            start = session.read_accumulators()
            try:
                session.add(update)
            except GraphError as error:
                raise DataError(str(error)) from None
            added = session.read_accumulators()
        if diverged := newly_non_finite(start, added):
            raise DataError(f"it makes the accumulator {diverged[0]} NaN or infinite")
        return added

    def peaks(self, update: Update, totals: Collection[str]) -> dict[str, float]:
        peaks = super().peaks(update, totals)
        if len(peaks) < len(totals):
            peaks |= {n: peak(v) for n, v in self.try_alone(update).items()}
        return peaks


class _GraphFold(Sums):
    def __init__(self, aggregation: Aggregation, session: ShardSession, careful: bool) -> None:
        super().__init__(aggregation)
        self._session, self._careful = session, careful
        self._start = session.read_accumulators()

    def add(self, update: Update) -> None:
        try:
            self._session.add(update)
        except GraphError as error:
            # Only a careful fold knows that this upload, not an earlier one, is to blame.
            raise (RetryShard(str(error)) if self._careful else RetryShard()) from None
        super().add(update)

    def finish(self) -> tuple[bytes, list[str]]:
        diverged = newly_non_finite(self._start, self._session.read_accumulators())
        if diverged and not self._careful:  # One upload may be to blame.
            raise RetryShard
        return self._session.write_partial(self.totals()), [*self.overflowed(), *diverged]
