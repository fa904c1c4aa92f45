"""The PTransforms of a round. Only references travel through them, never tensors."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from fedbeam.runs.attempts import Attempt, Partial, Shard
from fedbeam.runs.records import Commit
from fedbeam.steps import round as steps


@dataclasses.dataclass(eq=False)
class RunRound(beam.PTransform):
    """A whole round, for the attempt that `fedbeam.begin_round` returned. Gives its commit."""

    attempt: Attempt

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection[Commit]:
        shards = self.attempt.shards
        alone = len(shards) == 1  # Then a shuffle would only take time.
        return (
            pipeline
            | "Shards" >> Spread([shards] if alone else shards)
            | Aggregate(whole_rounds=alone)
            | CommitRound(self.attempt)
        )


@dataclasses.dataclass(eq=False)
class Aggregate(beam.PTransform):
    """Takes the shards of any number of rounds, and gives each round's partials as a list.

    Each shard is folded, the sizes of a round's updates are compared, and the shards that lose an
    outlier are folded again.

    With `whole_rounds`, each element is a list of one round's shards, which one worker folds.
    """

    whole_rounds: bool = False

    def expand(self, shards: beam.PCollection) -> beam.PCollection[list[Partial]]:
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
        return f"FoldShards-{attempt.id}" >> cls()


@dataclasses.dataclass(eq=False)
class CommitRound(beam.PTransform):
    """Merges the partials, runs the server step, commits and publishes. Gives the commit."""

    attempt: Attempt

    def expand(self, partials: beam.PCollection) -> beam.PCollection[Commit]:
        return partials | "Commit" >> beam.Map(_commit, self.attempt)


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


def _fold_all(shards: Sequence[Shard]) -> Iterator[list]:
    if shards:
        compared = steps.compare_sizes([steps.fold_shard(shard) for shard in shards])
        yield [steps.refold(*each) for each in compared]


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
