"""The PTransforms of a round. Only references travel through them, never tensors."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import apache_beam as beam

from fedbeam.runs.attempts import Attempt, Partial, Shard
from fedbeam.runs.records import Commit
from fedbeam.steps import round as steps
from fedbeam.transforms.spreading import Spread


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

    With `whole_rounds`, each element is a list of one round's shards, which one worker folds.
    """

    whole_rounds: bool = False

    def expand(self, shards: beam.PCollection) -> beam.PCollection[list[Partial]]:
        if self.whole_rounds:
            return shards | "Fold" >> beam.FlatMap(_fold_all)
        return (
            shards
            | "Fold" >> beam.Map(lambda shard: (shard.attempt.round, steps.fold_shard(shard)))
            | "Gather" >> beam.GroupByKey()
            # Float addition depends on order, and a shuffle keeps none.
            | "Order" >> beam.MapTuple(_in_order)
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


def _fold_all(shards: Sequence[Shard]) -> Iterator[list]:
    if shards:
        yield [steps.fold_shard(shard) for shard in shards]


def _in_order(_round: int, partials: Iterable) -> list:
    by_position = {partial.shard.position: partial for partial in partials}
    return [by_position[position] for position in sorted(by_position)]


def _commit(partials: list, attempt: Attempt) -> Commit:
    return steps.commit(attempt, partials)
