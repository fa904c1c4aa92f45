"""Picks, from a round's config, the parts that run it. Nothing after this asks which they are."""

import dataclasses
import functools
import platform
import threading
from collections.abc import Callable, Sequence

import cachetools
import numpy as np

import fedbeam
from fedbeam.checkpoints import Tensors
from fedbeam.checkpoints.tensors import model_norm
from fedbeam.engine.aggregators import Aggregator
from fedbeam.engine.aggregators.graph import GraphAggregator
from fedbeam.engine.aggregators.sums import SumAggregator
from fedbeam.engine.plans import Plan, V1Plan, open_plan
from fedbeam.engine.plans.base import read_state
from fedbeam.engine.plans.deltas import PlanDeltas, find_clips
from fedbeam.engine.server_step import ServerStep, State
from fedbeam.engine.sizes import DeltaReader, SizeRule, count_rule, delta_rule
from fedbeam.engine.validation import PlanValidator, Validator
from fedbeam.runs import paths
from fedbeam.runs.config import RoundConfig, Settings
from fedbeam.runs.records import Files
from fedbeam.runs.run import Run

_plans: cachetools.LRUCache = cachetools.LRUCache(maxsize=4)
_tasks: cachetools.LRUCache = cachetools.LRUCache(maxsize=4)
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
    delta_reader: Callable[[], DeltaReader]
    size_rules: Sequence[SizeRule]
    """For the sizes that the validator measures."""
    compares_uploads: bool
    """Whether an upload may be rejected for how it compares with others."""


def load_task(run: Run, config: RoundConfig, inputs: Files | None) -> Task:
    """Returns the parts for a round that starts from `inputs`.

    Without inputs, as for a round whose state has expired, the checks that need them are left out.
    """
    plan = load_plan(run, config)
    if inputs is None:
        return plan_task(plan, config.settings)

    def read(name: str) -> Tensors:
        return read_state(run.read(inputs[name])) if name in inputs else {}

    key = (plan, config, *map(inputs.get, (paths.SAVEPOINT, paths.INTERMEDIATE)), run.folder)
    with _lock:
        if key not in _tasks:
            _tasks[key] = plan_task(plan, config.settings, read, config.plan.noise)
        return _tasks[key]


def plan_task(
    plan: Plan,
    settings: Settings,
    read: Callable[[str], Tensors] | None = None,
    noise: bool = False,
) -> Task:
    """Returns the parts for a plan's round. `read` gives the tensors of one of its inputs."""
    bounds = read(paths.INTERMEDIATE) if read and plan.aggregation.bounded_by_state else None
    aggregation = plan.aggregation.for_round(
        bounds, settings.wrap_integers, settings.max_upload_bytes
    )
    aggregator, try_alone = SumAggregator(aggregation), None
    if aggregation.graph_reason:
        assert isinstance(plan, V1Plan)
        aggregator = GraphAggregator(plan, aggregation)
        try_alone = aggregator.try_alone

    meaning = aggregation.meaning
    clips = find_clips(aggregation, read(paths.SAVEPOINT)) if read and meaning.clipped else {}
    is_clipped = bool(clips) and meaning.deltas[0].tensors in clips
    # With noise, the guarantee needs each client to be judged alone.
    compares = not (noise and is_clipped)
    rules = [count_rule(n, name) for n, name in enumerate(meaning.counts) if compares]
    if read and settings.outlier_factor and not is_clipped:
        norm = functools.cache(lambda: model_norm(read(paths.SAVEPOINT)))
        columns = range(len(rules), len(rules) + len(meaning.deltas))
        rules += [delta_rule(column, settings.outlier_factor, norm) for column in columns]
    return Task(
        upload_limit=aggregation.upload_limit,
        validator=functools.partial(PlanValidator, aggregation, clips, not compares, try_alone),
        aggregator=aggregator,
        server_step=plan,
        delta_reader=functools.partial(PlanDeltas, aggregation, try_alone),
        size_rules=rules,
        compares_uploads=compares,
    )


def load_plan(run: Run, config: RoundConfig | None = None) -> Plan:
    """Returns the plan of a config, by default the open round's. A process analyses it once."""
    config = config or run.config()
    key = (config.plan.sha256, config.settings.phase, config.settings.onednn)
    with _lock:
        if key not in _plans:
            _plans[key] = open_plan(run.read_plan(), key[1], f"The plan {key[0][:12]}")
            _plans[key].onednn = config.settings.onednn
        return _plans[key]


def clear_cache() -> None:
    """Frees the plans that this process keeps warm, with their TensorFlow sessions."""
    with _lock:
        _plans.clear()
        _tasks.clear()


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
