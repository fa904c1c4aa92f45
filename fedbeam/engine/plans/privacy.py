"""Reads what a plan's next round spends, from the plan's state.

TFF's DP aggregator keeps its kind of event in `dp_event`, and TensorFlow Privacy keeps the clip
and the noise in `query_state`. The numbers are taken from the second, which the graph uses.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from fedbeam.checkpoints import Tensors
from fedbeam.checkpoints.tensors import model_weights
from fedbeam.engine.plans.base import Plan
from fedbeam.engine.plans.deltas import QUANTILE, find_clips
from fedbeam.engine.validation import clip_allowance
from fedbeam.privacy.accounting import Event, round_up

if TYPE_CHECKING:
    from fedbeam.engine.queries.query import Query

_EVENT = "dp_event/class_name"
_TREE = "tree_state"
_COVERED_METRICS = ("dp_query_metrics/", "update_non_finite")
_LEAST_SECRET_SEED = 1 << 32
_DIGITS = 5
"""An adaptive clip changes the multiplier's last bits in every round. These digits stay."""


class _NoBound(Exception):
    """No privacy bound is known for the plan. The message says why."""


def read_event(plan: Plan, state: Tensors, limits_participations: bool) -> Event:
    """Returns the event of the round that starts from this state. Imports TensorFlow."""
    try:
        query = _find_query(plan, state)
        is_tree = any(_TREE in name for name in query)
        allowance = clip_allowance(spec.dtype for spec in plan.aggregation.inputs.values())
        if is_tree:
            event = _tree_event(query, allowance, limits_participations)
        else:
            event = _gaussian_event(plan, state, query, allowance)
    except _NoBound as why:
        return Event.unbounded(str(why))
    divisor = query.get("denominator")
    return dataclasses.replace(
        event,
        divisor=None if divisor is None else float(divisor),
        not_covered=(*not_covered(plan), *(["the savepoints"] if is_tree else [])),
    )


def release_event(query: "Query") -> Event:
    """Returns the event of a round of analytics, in which each table spends its own share."""
    epsilon = delta = 0.0
    for table in query.tables:
        if not (table.privacy and table.calibration):
            return Event.unbounded("its plan releases a table with no noise")
        # Selection takes half, and is calibrated for removing a client. Replacing one costs twice.
        times = 1.5 if table.privacy.mode == "selection" else 1
        epsilon += times * table.privacy.epsilon
        delta += times * table.privacy.delta
    return Event.release(epsilon, delta)


def not_covered(plan: Plan) -> list[str]:
    """Returns a DP plan's metrics and state tensors that depend on clients' data with no noise."""
    metrics = [n for n in plan.metrics if not any(part in n for part in _COVERED_METRICS)]
    # TFF's adaptive zeroing, for one, follows a quantile of the updates' sizes.
    estimates = [n for n in plan.state if n.endswith("/current_estimate") and QUANTILE not in n]
    return [*metrics, *estimates]


def _find_query(plan: Plan, state: Tensors) -> Tensors:
    """Returns the tensors of the plan's one DP query, after checking what its bound assumes."""
    if plan.noise.fixed:
        raise _NoBound("its plan fixes the seed of its noise, so anyone can subtract it")
    roots = [name.removesuffix(_EVENT) for name in state if name.endswith(f"/{_EVENT}")]
    if len(roots) != 1:
        raise _NoBound(f"its plan's state holds {len(roots) or 'no'} DP events, and not one")
    clips, inputs = find_clips(plan.aggregation, state), plan.aggregation.inputs
    deltas = plan.aggregation.meaning.deltas[0].tensors if plan.aggregation.meaning.clipped else ()
    if deltas not in clips:
        raise _NoBound("its plan encodes or weights the deltas, so their clip cannot be checked")
    model = model_weights(plan.state) or plan.state
    if sum(inputs[n].size or 0 for n in deltas) > sum(plan.state[n].size or 0 for n in model):
        raise _NoBound("its plan adds up more than one delta of each client, and noises only one")
    prefix = f"{roots[0]}query_state/"
    return {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}


def _gaussian_event(plan: Plan, state: Tensors, query: Tensors, allowance: float) -> Event:
    kinds = [
        state[name].item().decode(errors="replace")
        for name in state
        if "/dp_event/" in name and name.endswith("/class_name")
    ]
    if other := min(set(kinds) - {"GaussianDpEvent", "ComposedDpEvent"}, default=None):
        raise _NoBound(f"its plan's event is {other[:60]}, which fedbeam cannot account for")
    sums = [name.removesuffix("l2_norm_clip") for name in query if name.endswith("l2_norm_clip")]
    if not (
        len(sums) == kinds.count("GaussianDpEvent") == len(find_clips(plan.aggregation, state))
        and all(f"{each}stddev" in query for each in sums)
        and (plan.noise.secret or plan.noise.unseedable)
    ):
        raise _NoBound("its plan's DP query is neither the Gaussian nor the adaptive one")
    pairs = [(query[f"{each}stddev"], query[f"{each}l2_norm_clip"]) for each in sums]
    return _event(pairs, allowance)


def _tree_event(query: Tensors, allowance: float, limits_participations: bool) -> Event:
    ends = ("/clip_value", "/stddev", "/seeds", "/level_buffer_idx")
    found = [[query[name] for name in query if f"/{name}".endswith(end)] for end in ends]
    if any(len(each) != 1 for each in found) or any("indicator" in name for name in query):
        raise _NoBound("its plan's DP-FTRL restarts its tree or adapts its clip")
    [clip], [stddev], [seeds], [levels] = found
    # TensorFlow Privacy stores a given seed twice. One from the clock has a part below a billion.
    if seeds[0] == seeds[1] or abs(seeds).min() < _LEAST_SECRET_SEED:
        raise _NoBound(
            "its DP-FTRL seed was chosen, or comes from the clock, where `fedbeam compile` "
            "would draw a secret one"
        )
    if not limits_participations:
        raise _NoBound("DP-FTRL assumes a limit on each client's rounds, as --max-participations")
    event = _event([(stddev, clip)], allowance)
    step = sum(1 << int(level) for level in levels)
    return event if event.why else dataclasses.replace(event, kind="tree", step=step)


def _event(pairs: Iterable[tuple], allowance: float) -> Event:
    """Returns the event of sums that each have this noise and this clip."""
    ratios = [
        allowance * abs(float(clip) / float(stddev)) if stddev else math.inf
        for stddev, clip in pairs
    ]
    return Event.gaussian(*(1 / round_up(r, _DIGITS) if 0 < r < math.inf else 0 for r in ratios))
