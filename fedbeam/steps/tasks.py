"""Picks, from a round's config, the parts that run it. Nothing after this asks which they are."""

import dataclasses
import functools
import math
import platform
import threading
from collections.abc import Callable, Sequence

import cachetools
import numpy as np

import fedbeam
from fedbeam.checkpoints.tensors import model_norm, sum_of_squares
from fedbeam.compression import Buffer
from fedbeam.engine.aggregators import Aggregator, Pass, masked
from fedbeam.engine.aggregators.graph import GraphAggregator
from fedbeam.engine.aggregators.mean import MeanAggregator
from fedbeam.engine.aggregators.robust import RobustAggregator
from fedbeam.engine.aggregators.sums import SumAggregator
from fedbeam.engine.models.model import Model, SentModel
from fedbeam.engine.models.noise import NoisyOptimizer
from fedbeam.engine.models.optimizer import Optimizer
from fedbeam.engine.models.slices import SLICE_BYTES
from fedbeam.engine.models.update import EXAMPLES
from fedbeam.engine.models.validation import ModelDeltas, ModelValidator, upload_limit
from fedbeam.engine.plans import Plan, V1Plan, open_plan
from fedbeam.engine.plans.base import read_state
from fedbeam.engine.plans.deltas import PlanDeltas, find_clips
from fedbeam.engine.plans.privacy import read_event, release_event
from fedbeam.engine.server_step import ServerStep, State
from fedbeam.engine.sizes import DeltaReader, SizeRule, count_rule, delta_rule
from fedbeam.engine.validation import PlanValidator, Validator
from fedbeam.errors import MissingFileError, RunError, UsageError
from fedbeam.privacy.accounting import Event
from fedbeam.runs import paths, records
from fedbeam.runs.config import ModelSettings, RoundConfig, Settings
from fedbeam.runs.records import Files
from fedbeam.runs.run import Run

_loaded: cachetools.LRUCache = cachetools.LRUCache(maxsize=4)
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
    event: Callable[[Callable[[str], Buffer]], Event]
    """Returns what a round with noise spends, given what reads the files that it starts from."""
    passes: Sequence[Pass] = ()
    """The aggregator's work between the fold and the merge."""
    masking: masked.Masking | None = None
    """What each device sends, if the uploads are cohorts of secure aggregation."""


def load_task(run: Run, config: RoundConfig, round: int, inputs: Files | None) -> Task:
    """Returns the parts for a round that starts from `inputs`.

    Without inputs, as for a round whose state has expired, the checks that need them are left out.
    """

    def read(name: str) -> bytes:
        if inputs is None:
            raise RunError(
                f"What round {round} of {run} started from has expired. Try a later one."
            )
        return run.read(inputs[name]) if name in inputs else b""

    task = load_model(run) if config.settings.model else load_plan(run, config)
    key = (run.folder, id(task), config, round, inputs and inputs[paths.SAVEPOINT])
    with _lock:
        if key not in _tasks:
            if isinstance(task, Model):
                _tasks[key] = model_task(task, config.settings, round, read)
            else:
                reader = None if inputs is None else read
                read_keys = functools.partial(read_cohort_keys, run, round)
                _tasks[key] = plan_task(task, config.settings, reader, config.task.noise, read_keys)
        return _tasks[key]


def read_cohort_keys(run: Run, round: int, cohort: str) -> bytes | None:
    """Returns the file of a cohort's keys, if the round has one."""
    try:
        return run.folder.read(paths.cohort_keys(round, cohort))
    except MissingFileError:
        return None


def count_passes(config: RoundConfig, uploads: int) -> int:
    """Returns how many of its task's passes are worth sharing among workers in such a round."""
    own = config.settings.model
    if config.task.analytics:
        return 1
    if own is None or own.aggregate == "mean" or uploads * config.task.update_bytes < SLICE_BYTES:
        return 0
    return 3 if own.aggregate == "krum" else 2


def load_server_step(run: Run, config: RoundConfig | None = None) -> ServerStep:
    """Returns the server step of a config, by default the open round's."""
    return load_task(run, config or run.config(), 0, None).server_step


def make_optimizer(model: Model, settings: ModelSettings) -> Optimizer:
    numbers = (settings.learning_rate, settings.momentum, settings.beta1, settings.beta2)
    arguments = (model, settings.optimizer, *numbers, settings.tau, settings.buffers)
    if settings.noise_multiplier and settings.clip:
        return NoisyOptimizer(*arguments, settings.noise_multiplier * settings.clip, settings.tied)
    return Optimizer(*arguments)


def model_task(
    model: Model, settings: Settings, round: int = 0, read: Callable[[str], bytes] = lambda _: b""
) -> Task:
    """Returns the parts for a model's round. `read` gives one of its inputs."""
    own, sent = settings.model, SentModel(model, lambda: read(paths.CLIENT_INIT))
    assert own is not None
    limit, weighted = settings.max_upload_bytes or upload_limit(model), own.is_weighted
    compares = not own.noise_multiplier  # The guarantee needs each client to be judged alone.
    rules = [count_rule(0, f"its {EXAMPLES}")] if weighted else []
    if settings.outlier_factor and compares:
        norm = functools.cache(lambda: math.sqrt(sum(map(sum_of_squares, sent.vectors()))))
        rules.append(delta_rule(1, settings.outlier_factor, norm))
    aggregator: Aggregator = MeanAggregator(sent, weighted, own.clip, settings.min_clients)
    passes = []
    if own.aggregate != "mean":
        robust = RobustAggregator(sent, own.aggregate, own.tolerate, own.clip, settings.min_clients)
        aggregator, passes = robust, robust.passes
    return Task(
        upload_limit=limit,
        validator=lambda _thorough: ModelValidator(sent, round, weighted, own.clip, limit),
        aggregator=aggregator,
        server_step=make_optimizer(model, own),
        delta_reader=ModelDeltas,
        size_rules=rules,
        compares_uploads=compares,
        event=lambda _read: Event.gaussian(own.noise_multiplier or 0),
        passes=passes,
    )


def plan_task(
    plan: Plan,
    settings: Settings,
    read: Callable[[str], bytes] | None = None,
    noise: bool = False,
    read_keys: Callable[[str], bytes | None] = lambda cohort: None,
) -> Task:
    """Returns the parts for a plan's round. `read` gives an input, and `read_keys` a cohort's."""
    if plan.is_analytics:
        return _query_task(plan, settings, read)
    is_bounded = plan.aggregation.bounded_by_state
    bounds = read_state(read(paths.INTERMEDIATE)) if read and is_bounded else None
    aggregation = plan.aggregation.for_round(
        bounds, settings.wrap_integers, settings.max_upload_bytes
    )
    if not settings.clear_secure_sums and any(a.secure for a in plan.aggregation.accumulators):
        aggregation = dataclasses.replace(aggregation, masked=masked.find_masked(plan.aggregation))
    aggregator, try_alone = SumAggregator(aggregation), None
    if aggregation.graph_reason:
        assert isinstance(plan, V1Plan)
        aggregator = GraphAggregator(plan, aggregation)
        try_alone = aggregator.try_alone

    inputs = masked.masked_inputs(aggregation, plan.phase) if aggregation.masked else []
    aggregation = masked.plain_part(aggregation) if inputs else aggregation
    meaning = aggregation.meaning
    state = read_state(read(paths.SAVEPOINT)) if read and meaning.clipped else {}
    clips = find_clips(aggregation, state) if state else {}
    is_clipped = bool(clips) and meaning.deltas[0].tensors in clips
    # With noise, the guarantee needs each client to be judged alone.
    compares = not (noise and is_clipped)
    rules = [count_rule(n, name) for n, name in enumerate(meaning.counts) if compares]
    if read and settings.outlier_factor and not is_clipped:
        norm = functools.cache(lambda: model_norm(read_state(read(paths.SAVEPOINT))))
        columns = range(len(rules), len(rules) + len(meaning.deltas))
        rules += [delta_rule(column, settings.outlier_factor, norm) for column in columns]
    task = Task(
        upload_limit=aggregation.upload_limit,
        validator=functools.partial(PlanValidator, aggregation, clips, not compares, try_alone),
        aggregator=aggregator,
        server_step=plan,
        delta_reader=functools.partial(PlanDeltas, aggregation, try_alone),
        size_rules=rules,
        compares_uploads=compares,
        event=lambda read: read_event(
            plan, read_state(read(paths.SAVEPOINT)), bool(settings.max_participations)
        ),
    )
    if not inputs:
        return task
    masking = masked.Masking(inputs, aggregation, task.validator)
    return dataclasses.replace(
        task,
        upload_limit=masking.upload_limit,
        validator=lambda _thorough: masked.CohortValidator(
            masking, read_keys, settings.min_clients
        ),
        aggregator=masked.MaskedAggregator(aggregator, masking),
        masking=masking,
    )


def _query_task(plan: Plan, settings: Settings, read: Callable[[str], bytes] | None) -> Task:
    # Only analytics pays for importing Arrow.
    from fedbeam.engine.aggregators.group_by import GroupByAggregator
    from fedbeam.engine.plans.query import QueryPlan
    from fedbeam.engine.queries.validation import QueryValidator

    def no_deltas() -> DeltaReader:
        raise UsageError("An analytics plan changes no model, so it has no outliers to compare.")

    assert isinstance(plan, QueryPlan)
    query = plan.query(read(paths.INTERMEDIATE)) if read else plan.form
    aggregator = GroupByAggregator(query, settings.wrap_integers)
    limit = settings.max_upload_bytes or plan.aggregation.upload_limit
    return Task(
        upload_limit=limit,
        validator=functools.partial(QueryValidator, query, limit),
        aggregator=aggregator,
        server_step=plan,
        delta_reader=no_deltas,
        size_rules=(),
        compares_uploads=not query.has_noise,
        event=lambda read: release_event(plan.query(read(paths.INTERMEDIATE))),
        passes=aggregator.passes,
    )


def load_plan(run: Run, config: RoundConfig | None = None) -> Plan:
    """Returns the plan of a config, by default the open round's. A process analyses it once."""
    config = config or run.config()
    if config.settings.model:
        raise UsageError(
            f"{run} trains a model, and has no plan. Give a function, with --train or --function."
        )
    key = (config.task.sha256, config.settings.phase, config.settings.onednn)
    with _lock:
        if key not in _loaded:
            _loaded[key] = open_plan(
                run.read_task(config=config), key[1], f"The plan {key[0][:12]}"
            )
            _loaded[key].onednn = config.settings.onednn
        return _loaded[key]


def load_model(run: Run) -> Model:
    """Returns the description of a model run's model."""
    key = run.first_config.task.sha256
    with _lock:
        if key not in _loaded:
            _loaded[key] = records.load(run.read_task(), Model, f"The model.json of {run}")
        return _loaded[key]


def clear_cache() -> None:
    """Frees the plans and models that this process keeps warm, with their TensorFlow sessions."""
    with _lock:
        _loaded.clear()
        _tasks.clear()


def state_files(state: State) -> dict[str, Buffer]:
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
