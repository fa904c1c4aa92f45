"""The PTransforms of a round. Only references travel through them, never tensors."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam

from fedbeam.runs.attempts import Attempt, Shard
from fedbeam.steps import committing
from fedbeam.transforms.spreading import Spread


@dataclasses.dataclass(eq=False)
class FoldShards(beam.PTransform):
    """Folds each shard into a partial. Gives one list for each round: its partials, in order."""

    fold: Callable[[Shard], Any]

    @classmethod
    def of(cls, attempt: Attempt) -> "FoldShards":
        return cls(functools.partial(committing.fold_for_commit, attempt))

    def expand(self, shards: beam.PCollection) -> beam.PCollection:
        return (
            shards
            | "Fold" >> beam.Map(_keyed_by_round, self.fold)
            | "Gather" >> beam.GroupByKey()
            # Float addition depends on order, and a shuffle keeps none.
            | "Order" >> beam.Map(_in_order)
        )


@dataclasses.dataclass(eq=False)
class CommitRound(beam.PTransform):
    """Merges the partials, runs the server step, commits and publishes. Gives the commit."""

    attempt: Attempt

    def expand(self, partials: beam.PCollection) -> beam.PCollection:
        return partials | "Commit" >> beam.Map(_commit, self.attempt)


@dataclasses.dataclass(eq=False)
class RunRound(beam.PTransform):
    """A whole round, for the attempt that `fedbeam.begin_round` returned. Gives its commit."""

    attempt: Attempt

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        return (
            pipeline
            | "Shards" >> Spread(self.attempt.shards)
            | FoldShards.of(self.attempt)
            | CommitRound(self.attempt)
        )


def _keyed_by_round(shard: Shard, fold: Callable[[Shard], Any]) -> tuple[int, Any]:
    return shard.round, fold(shard)


def _in_order(group: tuple[int, Iterable[Any]]) -> Any:
    by_position = {partial.shard.position: partial for partial in group[1]}
    return [by_position[position] for position in sorted(by_position)]


def _commit(partials: Any, attempt: Attempt) -> Any:
    return committing.commit_round(attempt, partials)
