"""The PTransforms of a round. Only references travel through them, never tensors."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from fedbeam.runs.attempts import Attempt, Partial, Shard
from fedbeam.runs.records import Commit
from fedbeam.steps import round as steps
from fedbeam.steps.passes import Batch, share_pass
from fedbeam.steps.tasks import count_passes
from fedbeam.storage import map_on_threads


@dataclasses.dataclass(eq=False)
class RunRound(beam.PTransform):
    """A whole round, for the attempt that `fedbeam.begin_round` returned. Gives its commit.

    With `threads`, one worker folds all the shards, on that many threads. On one machine, that
    saves the tenth of a second that Beam takes to share them out and gather them.
    """

    attempt: Attempt
    threads: int | None = None

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[Commit]:
        attempt, passes = self.attempt, passes_of(self.attempt)
        if self.threads:
            run = beam.Map(_run_alone, attempt, passes, self.threads)
            return begin | beam.Impulse() | "Round" >> run
        alone = attempt.counts.shards == 1  # Then a shuffle would only take time.
        return (
            begin
            | "Shards" >> Spread([attempt.shards] if alone else attempt.shards)
            | Aggregate(whole_rounds=alone, passes=passes)
            | CommitRound(attempt)
        )


@dataclasses.dataclass(eq=False)
class Aggregate(beam.PTransform):
    """Takes the shards of any number of rounds, and gives each round's partials as a list.

    Each shard is folded, the sizes of a round's updates are compared, and the shards that lose an
    outlier are folded again. Then come the aggregator's further passes, if it has any.

    With `whole_rounds`, each element is a list of one round's shards, which one worker folds.
    """

    whole_rounds: bool = False
    passes: int = 0

    def expand(self, shards: beam.PCollection) -> beam.PCollection[list[Partial]]:
        rounds = self._fold(shards)
        for number in range(self.passes):
            rounds |= f"Pass{number}" >> _RunPass(number)
        return rounds

    def _fold(self, shards: beam.PCollection) -> beam.PCollection:
        if self.whole_rounds:
            return shards | "Fold" >> beam.FlatMap(_fold_all)
        return (
            shards
            # Beam 2.72 fails on the annotation of an optional argument.
            | "Fold" >> beam.Map(lambda shard: steps.fold_shard(shard))
            | "Gather" >> _GatherRounds()
            | "Compare" >> beam.FlatMap(_compare)
            | "Spread" >> beam.GroupByKey()
            | "Refold" >> beam.Map(_refold)
            | "GatherAgain" >> _GatherRounds()
        )


class FoldShards(Aggregate):
    """Takes `attempt.shards`, and gives their partials as one list, for `CommitRound`."""

    @classmethod
    def of(cls, attempt: Attempt) -> beam.PTransform:
        return f"FoldShards-{attempt.id}" >> cls(passes=passes_of(attempt))


@dataclasses.dataclass(eq=False)
class CommitRound(beam.PTransform):
    """Merges the partials, runs the server step, commits and publishes. Gives the commit."""

    attempt: Attempt

    def expand(self, partials: beam.PCollection) -> beam.PCollection[Commit]:
        return partials | "Commit" >> beam.Map(_commit, self.attempt)


def passes_of(attempt: Attempt) -> int:
    return count_passes(attempt.config, attempt.counts.listed)


@dataclasses.dataclass(eq=False)
class _RunPass(beam.PTransform):
    """Shares out a pass, and gives each round's partials on once all its batches are done."""

    number: int

    def expand(self, rounds: beam.PCollection) -> beam.PCollection:
        return (
            rounds
            | "Share" >> beam.FlatMap(_share, self.number)
            | "Spread" >> beam.GroupByKey()
            | "Run" >> beam.Map(_run_batch)
            | "Wait" >> beam.GroupByKey()
            | "Partials" >> beam.Map(lambda group: next(filter(None, group[1])))
        )


class _GatherRounds(beam.PTransform):
    def expand(self, partials: beam.PCollection) -> beam.PCollection:
        return (
            partials
            | "Key" >> beam.Map(lambda partial: (partial.shard.attempt.round, partial))
            | beam.GroupByKey()
            # Float addition depends on order, and a shuffle keeps none.
            | "Order" >> beam.MapTuple(_in_order)
        )


def _in_order(_round: int, partials: Iterable) -> list:
    by_position = {partial.shard.position: partial for partial in partials}
    return [by_position[position] for position in sorted(by_position)]


def _compare(partials: list) -> Iterator[tuple[tuple[int, int], Any]]:
    for partial, outliers in steps.compare_sizes(partials):
        yield (partial.shard.attempt.round, partial.shard.position), (partial, outliers)


def _refold(group: tuple[Any, Iterable]) -> Any:
    return steps.refold(*next(iter(group[1])))


def _share(partials: list, number: int) -> Iterator[tuple[tuple[int, int], Any]]:
    round = partials[0].shard.attempt.round
    for batch in share_pass(partials, number):
        yield (round, batch.first), batch
    yield (round, -1), partials  # They go along, since a job must be one chain.


def _run_batch(group: tuple[Any, Iterable]) -> tuple[int, Any]:
    (round, _), (item, *_) = group
    if isinstance(item, Batch):
        item.run()
        return round, []
    return round, item


def _fold_all(shards: Sequence[Shard], threads: int = 1) -> Iterator[list]:
    if shards:
        compared = steps.compare_sizes(map_on_threads(steps.fold_shard, shards, threads))
        yield map_on_threads(lambda each: steps.refold(*each), compared, threads)


def _run_alone(_: bytes, attempt: Attempt, passes: int, threads: int) -> Commit:
    (partials,) = _fold_all(attempt.shards, threads)
    for number in range(passes):
        map_on_threads(Batch.run, share_pass(partials, number), threads)
    return steps.commit(attempt, partials)


def _commit(partials: list, attempt: Attempt) -> Commit:
    return steps.commit(attempt, partials)


@dataclasses.dataclass(eq=False)
class Spread(beam.PTransform):
    items: Sequence[Any]

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        if len(self.items) < 2 or not isinstance(begin.pipeline.runner, FnApiRunner):
            return begin | beam.Create(self.items)
        # Create's own way has six steps, and setting them up adds 20 ms to a round of 75.
        numbered = list(enumerate(self.items))
        return (
            begin
            | beam.Impulse()
            | "Number" >> beam.FlatMap(lambda _: numbered)
            | beam.GroupByKey()
            | "Items" >> beam.FlatMap(lambda group: group[1])
        )
