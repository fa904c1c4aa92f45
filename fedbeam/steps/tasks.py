"""Picks, from a round's config, the parts that run it. Nothing after this asks which they are."""

import dataclasses
import functools
import platform
import threading
from collections.abc import Callable

import cachetools
import numpy as np

import fedbeam
from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors
from fedbeam.engine.aggregators import Aggregator
from fedbeam.engine.aggregators.graph import GraphAggregator
from fedbeam.engine.aggregators.sums import SumAggregator
from fedbeam.engine.plans import Plan, V1Plan, open_plan
from fedbeam.engine.server_step import ServerStep, State
from fedbeam.engine.validation import PlanValidator, Validator
from fedbeam.formats.update import Update
from fedbeam.runs import paths
from fedbeam.runs.config import RoundConfig, Settings
from fedbeam.runs.records import Files
from fedbeam.runs.run import Run

_plans: cachetools.LRUCache = cachetools.LRUCache(maxsize=4)
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Task:
    """The parts that run one round."""

    upload_limit: int
    """The most bytes that an upload may have."""
    validator: Callable[[bool], Validator]
    """Makes a validator for one thread. Given True, it also makes the checks that are slow."""
    aggregator: Aggregator
    server_step: ServerStep
    unpack: Callable[[Update], Tensors]
    """Returns what the aggregator makes of one update, beyond the tensors that it holds."""


def load_task(run: Run, config: RoundConfig, inputs: Files | None) -> Task:
    """Returns the parts for a round that starts from `inputs`.

    Without inputs, as for a round whose state has expired, the checks that need them are left out.
    """
    plan, state = load_plan(run, config), None
    if inputs is not None and plan.aggregation.bounded_by_state:
        file = inputs.get(paths.INTERMEDIATE)
        state = checkpoints.decode(run.read(file)) if file else {}
    return plan_task(plan, config.settings, state)


def plan_task(plan: Plan, settings: Settings, state: Tensors | None = None) -> Task:
    """Returns the parts for a plan's round, whose intermediate state is `state`."""
    aggregation = plan.aggregation.for_round(
        state, settings.wrap_integers, settings.max_upload_bytes
    )
    aggregator, try_alone = SumAggregator(aggregation), None
    if aggregation.graph_reason:
        assert isinstance(plan, V1Plan)
        aggregator = GraphAggregator(plan, aggregation)
        try_alone = aggregator.try_alone
    validator = functools.partial(PlanValidator, aggregation, try_alone)
    return Task(aggregation.upload_limit, validator, aggregator, plan, try_alone or (lambda _: {}))


def load_plan(run: Run, config: RoundConfig | None = None) -> Plan:
    """Returns the plan of a config, by default the open round's. A process analyses it once."""
    config = config or run.config()
    key = (config.plan.sha256, config.settings.phase)
    with _lock:
        if key not in _plans:
            _plans[key] = open_plan(run.read_plan(), key[1], f"The plan {key[0][:12]}")
        return _plans[key]


def clear_cache() -> None:
    """Frees the plans that this process keeps warm, with their TensorFlow sessions."""
    with _lock:
        _plans.clear()


def state_files(state: State) -> dict[str, bytes]:
    """Returns a state's files, by the names in `paths`."""
    files = {
        paths.SAVEPOINT: state.savepoint,
        paths.CLIENT_INIT: state.client_init,
        paths.INTERMEDIATE: state.intermediate,
    }
    for served_at, slices in state.slices.items():
        files |= {paths.slice_name(served_at, key): data for key, data in enumerate(slices)}
    return {name: data for name, data in files.items() if data is not None}


def library_versions(server_step: ServerStep) -> dict[str, str]:
    """Returns the versions and settings that a round's arithmetic depends on."""
    return {
        "fedbeam": fedbeam.__version__,
        **server_step.versions(),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "machine": platform.machine(),
    }
