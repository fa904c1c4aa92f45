"""Finds, in a plan's updates, the change to the model and the amount of data behind it."""

import dataclasses
import sys
from collections.abc import Mapping

import numpy as np

from fedbeam.checkpoints import Tensors
from fedbeam.checkpoints.tensors import model_weights
from fedbeam.engine.aggregation import Aggregation
from fedbeam.engine.plans import Plan
from fedbeam.formats.update import Update


@dataclasses.dataclass(frozen=True)
class DeltaReader:
    tensors: list[str]
    """Those that make the delta, beside what the plan's graph unpacks from an update."""
    scalars: list[str]
    """Those that may be a weight or a number of examples."""
    declared_weight: str | None
    """The server multiplies by this one, so the client has not."""

    @classmethod
    def of(cls, plan: Plan, aggregation: Aggregation) -> "DeltaReader":
        sources = [
            term.source for term in aggregation.accumulators if term.source.dtype.kind in "iuf"
        ]
        declared = next((term.weight for term in aggregation.accumulators if term.weight), None)
        arrays = [spec for spec in sources if spec.shape]
        floats = [spec for spec in arrays if spec.dtype.kind == "f"]
        # Metrics can be arrays too, such as a confusion matrix.
        shapes = {plan.state[name].shape for name in model_weights(plan.state)}
        delta = [spec for spec in floats if spec.shape in shapes] or floats or arrays
        if not delta and not aggregation.graph_reason:
            delta = [spec for spec in sources if spec.name != declared]
        scalars = [spec.name for spec in sources if spec.shape == () and spec not in delta]
        return cls(list(dict.fromkeys(spec.name for spec in delta)), scalars, declared)

    def direction(self, update: Update, unpacked: Tensors) -> tuple[np.ndarray, float]:
        """The delta as a unit vector, or as zeros; and its length."""
        parts = [*map(update.tensor, self.tensors), *unpacked.values(), np.zeros(0)]
        vector = np.concatenate([part.real.ravel() for part in parts], dtype=float)
        # Scaled first, so that no square overflows.
        if not (peak := float(np.abs(np.nan_to_num(vector, copy=False)).max(initial=0))):
            return vector, 0.0
        vector /= peak
        length = float(np.linalg.norm(vector))
        vector /= length
        return vector, min(length * peak, sys.float_info.max)

    def weigh(self, scalars: Mapping[str, np.ndarray]) -> tuple[str | None, str | None]:
        """From a round's scalars: which one multiplies the delta, and which counts examples.

        A plan does not say that its clients have multiplied. A weight shows by standing alone in
        the update, not among the metrics, and by being a count that differs between clients.
        """
        if self.declared_weight in scalars:
            return None, self.declared_weight
        counts = [
            name
            for name, values in scalars.items()
            if np.mean((values >= 1) & (values == np.round(values))) > 0.5 and (values > 1).any()
        ]
        examples = next((name for name in counts if "num_examples" in name), None)
        alone = [name for name in counts if name.count("/") <= 1]
        if examples:
            alone.sort(key=lambda name: -np.mean(scalars[name] == scalars[examples]))
        return (alone[0], alone[0]) if alone else (None, examples)
