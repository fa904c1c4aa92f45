"""The metrics of a model run: means over the uploads that carry them."""

import dataclasses
import heapq

import numpy as np

from fedbeam.engine.models.update import EXAMPLES, Report

MAX_PUBLISHED = 1000


@dataclasses.dataclass
class MetricSums:
    """For each metric, how many uploads carry it, their weight, and their weighted values."""

    sums: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def add(self, report: Report, weight: float) -> None:
        own = {name: [1, weight, weight * value] for name, value in report.metrics.items()}
        self.merge(own if report.examples is None else own | {EXAMPLES: [1, 1, report.examples]})

    def merge(self, others: dict[str, list[float]]) -> None:
        for name, (count, weight, total) in others.items():
            before = self.sums.get(name, (0, 0, 0))
            self.sums[name] = [before[0] + count, before[1] + weight, before[2] + total]

    def publish(self, min_clients: int) -> dict[str, np.ndarray]:
        """Returns the metrics that at least `min_clients` uploads carry, to expose no client's."""
        names = sorted(name for name, (count, _, _) in self.sums.items() if count >= min_clients)
        metrics = {}
        for name in heapq.nlargest(MAX_PUBLISHED, names, key=lambda name: self.sums[name][0]):
            _, weight, total = self.sums[name]
            is_whole = name == EXAMPLES and float(total).is_integer()
            value = total if name == EXAMPLES else total / weight
            metrics[name] = np.array(int(value) if is_whole else value)
        return metrics
