"""Finds in a plan's updates the deltas, their weights, and the norms that they are clipped to.

A plan says none of this, so it is read from what the server graph does with each total.
"""

import collections
import math
import re
from collections.abc import Callable, Mapping

import numpy as np

from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.checkpoints.tensors import model_weights, state_names
from fedbeam.engine.aggregation import Aggregation, Delta, Meaning
from fedbeam.engine.graphs.tracing import Influence
from fedbeam.formats.update import Update

_EXAMPLE_COUNT = re.compile(r"(^|/)num_(examples|batches)(/[0-9]+)?$")
# The names that TensorFlow Privacy's queries, and so TFF's aggregators, give their parts.
_DP_STATE = "query_state"
_CLIP = re.compile(rf"{_DP_STATE}/(.*/)?(l2_norm_clip|clip_value)$")
QUANTILE = "quantile_estimator_state"


def find_meaning(
    aggregation: Aggregation,
    server: Influence,
    state: Mapping[str, TensorSpec],
    sources: Mapping[str, TensorSpec],
    variables: Mapping[str, str],
) -> Meaning:
    """Returns what the tensors of a plan's updates mean.

    Args:
        aggregation: What the plan does with its updates.
        server: What its server graph does with the totals.
        state: The tensors of its savepoint.
        sources: For each total that is made of one of the update's tensors, that tensor.
        variables: For each other total, the graph's accumulator.
    """
    scalars = {t: s.name for t, s in sources.items() if s.shape == () and s.dtype.kind in "iuf"}
    divisors = server.divisors([*sources, *variables])
    weights = {total: divided for total, divided in divisors.items() if total in scalars}
    counts = [scalars[total] for total in weights]
    counts += [name for name in scalars.values() if _EXAMPLE_COUNT.search(name)]
    counts += [each.weight for each in aggregation.accumulators if each.weight]

    model = model_weights(state)
    shapes, into_model = {state[name].shape for name in model}, server.sources(model)
    # Mime's gradients reach the model a round later, through its optimizer's state.
    into_state = server.sources(state_names(server.saved))
    secure = {each.total.name for each in aggregation.accumulators if each.secure}

    def is_delta(total: str) -> bool:
        if total in weights or total in secure or total in variables:
            return total in variables and total in into_model
        spec = sources[total]
        if total in into_model:
            return spec.dtype.kind in "iuf" and (spec.shape != () or () in shapes)
        return total in into_state and spec.shape != () and spec.shape in shapes

    by_weight = collections.defaultdict(list)
    deltas = [total for total in (*sources, *variables) if is_delta(total)]
    for total in deltas if into_model.intersection(deltas) else ():
        weight = next((scalars[w] for w, divided in weights.items() if total in divided), None)
        by_weight[weight].append(total)
    found = [
        Delta(
            tensors=tuple(sources[total].name for total in totals if total in sources),
            variables=tuple(variables[total] for total in totals if total in variables),
            weight=weight,
        )
        for weight, totals in by_weight.items()
    ]
    # Compression after clipping could lengthen a delta, so the clip is enforced only on floats.
    clipped = (
        any(_DP_STATE in name for name in into_model)
        and list(by_weight) == [None]
        and all(total in sources and sources[total].dtype.kind == "f" for total in deltas)
    )
    return Meaning(tuple(dict.fromkeys(counts)), tuple(found), clipped)


def find_clips(aggregation: Aggregation, state: Tensors) -> dict[tuple[str, ...], float]:
    """Returns the norm that a DP plan's clients clip each group of tensors to in this state."""
    clips = {
        name: float(state[name]) for name in state if _CLIP.search(name) and not state[name].ndim
    }
    groups = {
        aggregation.meaning.deltas[0].tensors: [c for n, c in clips.items() if QUANTILE not in n],
        tuple(n for n in aggregation.inputs if QUANTILE in n): [
            clip for name, clip in clips.items() if QUANTILE in name
        ],
    }
    # If each layer has its own clip, the whole delta is checked against their combined norm.
    return {names: math.hypot(*norms) for names, norms in groups.items() if names and norms}


class PlanDeltas:
    """The `DeltaReader` of a plan. If the plan trains nothing, its sums count as the delta."""

    def __init__(
        self, aggregation: Aggregation, try_alone: Callable[[Update], Tensors] | None
    ) -> None:
        meaning, self._try_alone = aggregation.meaning, try_alone
        sums = [each.source for each in aggregation.accumulators]
        sums = [spec for spec in sums if spec.name not in meaning.counts]
        arrays = [spec for spec in sums if spec.shape]
        stand_ins = [spec for spec in arrays if spec.dtype.kind == "f"] or arrays or sums
        self._deltas = meaning.deltas or (Delta(tuple(spec.name for spec in stand_ins)),)
        self.weight = self._deltas[0].weight
        declared = (each.weight for each in aggregation.accumulators if each.weight)
        named = (name for name in meaning.counts if "num_examples" in name)
        self._examples = next(declared, None) or next(named, self.weight)

    def read(self, update: Update) -> tuple[list[np.ndarray], float, float | None]:
        parts = [update.tensor(name) for delta in self._deltas for name in delta.tensors]
        if self._try_alone:
            unpacked = self._try_alone(update)
            variables = [name for delta in self._deltas for name in delta.variables]
            parts += [unpacked[name] for name in (variables if parts else unpacked)]
        weight = float(update.tensor(self.weight)) if self.weight else 1
        examples = float(update.tensor(self._examples)) if self._examples else None
        # A weight of 1 is only there to count the clients.
        return parts, weight, examples if weight == 1 else weight
