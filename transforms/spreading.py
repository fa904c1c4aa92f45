"""Starts a job from a list, whose items go to all the workers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner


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
