"""Starts a run, or gives its open round another state to start from."""

import dataclasses
import fnmatch
import json
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from fedbeam.compression import Buffer
from fedbeam.engine.aggregators.masked import find_masked
from fedbeam.engine.aggregators.robust import MAX_KRUM_CLIENTS
from fedbeam.engine.plans import Plan
from fedbeam.engine.server_step import ServerStep
from fedbeam.errors import PlanError, UsageError
from fedbeam.formats.weights import Weights
from fedbeam.privacy.seeds import Seed
from fedbeam.runs import commits, paths, records
from fedbeam.runs.config import (
    AGGREGATES,
    BUFFERS,
    OPTIMIZERS,
    OUTLIER_FACTOR,
    ModelSettings,
    RoundConfig,
    Settings,
    TaskInfo,
)
from fedbeam.runs.history import RoundResult, round_result
from fedbeam.runs.records import ClientConfig, RoundInputs
from fedbeam.runs.run import Run, run_folder
from fedbeam.steps.check import Source, read_plan, read_source
from fedbeam.steps.read_model import read_model
from fedbeam.steps.tasks import library_versions, load_plan, make_optimizer, state_files
from fedbeam.storage import Location, StorageOptions

_Start = tuple[RoundConfig, dict[str, Buffer], ServerStep]

_ABOVE_ZERO = (lambda x: 0 < x < math.inf, "a number above 0")
_SHARE = (lambda x: 0 <= x < 1, "a number from 0 to below 1")
_COUNT = (lambda x: x > 0 and isinstance(x, numbers.Integral), "a whole number of at least 1")
_RANGES = {
    **dict.fromkeys(["min_clients", "shard_size", "max_upload_bytes"], _COUNT),
    **dict.fromkeys(["learning_rate", "tau", "clip"], _ABOVE_ZERO),
    **dict.fromkeys(["momentum", "beta1", "beta2"], _SHARE),
    "tolerate": (lambda x: 0 <= x < 0.5, "a share from 0 to below 0.5, such as 0.2"),
    "outlier_factor": (lambda x: x == 0 or 1 < x < math.inf, "a number above 1, or 0 for none"),
}
_UNUSED_BY = {"sgd": ("beta1", "beta2", "tau"), "adagrad": ("momentum", "beta2")}
_MAX_CLIENT_CONFIG_BYTES = 1 << 16


def init_run(
    run: Location,
    *,
    min_clients: int,
    plan: Source | None = None,
    checkpoint: Source | None = None,
    phase: str | None = None,
    clear_secure_sums: bool = False,
    wrap_integers: bool = False,
    model: Location | Weights = None,
    optimizer: str | None = None,
    learning_rate: float | None = None,
    momentum: float | None = None,
    beta1: float | None = None,
    beta2: float | None = None,
    tau: float | None = None,
    buffers: Sequence[str] | None = None,
    unweighted: bool = False,
    clip: float | None = None,
    aggregate: str | None = None,
    tolerate: float | None = None,
    client_config: Mapping[str, Any] | None = None,
    shard_size: int | None = None,
    max_upload_bytes: int | None = None,
    outlier_factor: float | None = OUTLIER_FACTOR,
    storage_options: StorageOptions = None,
) -> RoundResult:
    """Starts a run and publishes round 1's client files. Returns round 0, the initial state.

    Give either `plan` with its `checkpoint`, each as a path, a URL or content; or `model`, as a
    path or URL, a mapping of names to arrays, or a list of arrays. The arguments after `plan` and
    after `model` go with that one alone. `fedbeam init --help` explains each.

    Raises:
        FedbeamError: The folder is taken, a setting is wrong, or the plan or model cannot be used.
    """
    arguments = dict(locals())
    given = {name: value for name, value in arguments.items() if value is not None}
    given = {name: value for name, value in given.items() if value is not False}
    for name, (allows, wanted) in _RANGES.items():
        if name in given or name == "min_clients":
            value = arguments[name]
            if not (isinstance(value, numbers.Real) and allows(value)):
                raise UsageError(f"{name} is {value!r}. Give {wanted}.")
            given[name] = int(arguments[name]) if allows is _COUNT[0] else float(value)
    if (plan is None) == (model is None):
        raise UsageError("A run trains a model or runs a plan. Give one of --model and --plan.")
    for_models = [field.name for field in dataclasses.fields(ModelSettings)]
    for_plans = ["checkpoint", "phase", "clear_secure_sums", "wrap_integers"]
    if model is None:
        _refuse(given, for_models, "a plan, which fixes its own arithmetic")
    else:
        _refuse(given, for_plans, "a model run")

    settings = Settings(
        given["min_clients"],
        clear_secure_sums=bool(clear_secure_sums),
        wrap_integers=bool(wrap_integers),
        shard_size=given.get("shard_size"),
        max_upload_bytes=given.get("max_upload_bytes"),
        outlier_factor=given.get("outlier_factor") or None,
    )
    folder = run_folder(run, storage_options)
    folder.exists(paths.RUN)  # A wrong bucket should show before a large model is read.
    if plan is None:
        own = _model_settings({name: given[name] for name in for_models if name in given})
        if own.aggregate == "krum" and settings.min_clients > MAX_KRUM_CLIENTS:
            raise UsageError(
                f"Krum takes at most {MAX_KRUM_CLIENTS:,} uploads in a round. Lower --min-clients, "
                "or use the median or the trimmed mean."
            )
        start = _start_model(model, dataclasses.replace(settings, model=own), storage_options)
    else:
        opened = read_plan(plan, phase, storage_options)
        start = _start_plan(opened, checkpoint, settings, storage_options)
    config, files, server_step = start
    created = commits.create_run(folder, config, files, library_versions(server_step))
    return round_result(created, created.commit(0))


def _model_settings(given: dict[str, Any]) -> ModelSettings:
    """Returns the settings that were given, with the defaults of their optimizer."""
    optimizer = str(given.pop("optimizer", "sgd")).lower()
    if optimizer not in OPTIMIZERS:
        raise UsageError(f"There is no optimizer {optimizer}. Give one of {', '.join(OPTIMIZERS)}.")
    _refuse(given, _UNUSED_BY.get(optimizer, ["momentum"]), f"the optimizer {optimizer}")
    rule = given["aggregate"] = str(given.get("aggregate", "mean")).lower().replace("_", "-")
    if rule not in AGGREGATES:
        raise UsageError(f"There is no aggregate {rule}. Give one of {', '.join(AGGREGATES)}.")
    if rule == "mean":
        _refuse(given, ["tolerate"], "the mean, which tolerates no liar")
    given.setdefault("learning_rate", 1.0 if optimizer == "sgd" else 0.01)
    given.setdefault("beta1", 0.0 if optimizer == "adagrad" else 0.9)
    buffers = given.get("buffers", BUFFERS)
    given["buffers"] = (buffers,) if isinstance(buffers, str) else tuple(map(str, buffers))
    given["unweighted"] = bool(given.get("unweighted"))
    given["client_config"] = _plain_config(given.get("client_config", {}))
    return ModelSettings(optimizer, **given)


def _plain_config(config: Any) -> dict[str, Any]:
    try:
        text = json.dumps({**config}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"client_config cannot be stored: {error}. Give a mapping of plain numbers, text, "
            "booleans and lists."
        ) from None
    if len(text) > _MAX_CLIENT_CONFIG_BYTES:
        raise UsageError("client_config is over 64 kB as JSON. Give clients a file of their own.")
    for name in {"round", "client", "seed"} & config.keys():
        raise UsageError(f"client_config has {name!r}, which fedbeam fills in. Use another name.")
    return json.loads(text)


def _start_model(source: Any, settings: Settings, options: StorageOptions) -> _Start:
    assert settings.model is not None
    model, tensors = read_model(source, options)
    optimizer, description = make_optimizer(model, settings.model), records.dump(model)
    for pattern in () if settings.model.buffers == BUFFERS else settings.model.buffers:
        if not fnmatch.filter(model.tensors, pattern):
            raise UsageError(
                f"--buffers {pattern} matches none of the model's tensors, such as "
                f"{next(iter(model.tensors))}. Write a pattern such as '*running_mean'."
            )
    savepoint = optimizer.start(tensors)
    del tensors
    files = state_files(optimizer.prepare(savepoint, Seed.draw()))
    for_clients = ClientConfig(records.new_id(), settings.model.client_config, model.structure)
    files |= {paths.PLAN: description, paths.CLIENT_PLAN: records.dump(for_clients)}
    task = TaskInfo(records.sha256(description), "fast", len(model.tensors), model.size, False)
    return RoundConfig(task, settings), files, optimizer


def _start_plan(
    plan: Plan, checkpoint: Source | None, settings: Settings, options: StorageOptions
) -> _Start:
    from fedbeam.engine.plans.check import check_plan  # It imports TensorFlow.

    report = check_plan(plan)
    if not settings.clear_secure_sums:
        find_masked(plan.aggregation)
    if checkpoint is None and plan.state:
        raise UsageError(
            f"{plan.name} has server state, such as {next(iter(plan.state))}. "
            "Give its initial value with --checkpoint."
        )
    given = b"" if checkpoint is None else checkpoint
    files = _prepare(plan, *read_source(given, "checkpoint", options))
    files |= {paths.PLAN: plan.data, paths.CLIENT_PLAN: plan.client_plan}
    tensors, size = len(report.update_tensors), report.update_bytes
    noise, secure = plan.adds_noise(files.get(paths.INTERMEDIATE, b"")), bool(report.secure_sums)
    task = TaskInfo(
        records.sha256(plan.data), report.path, tensors, size, noise, secure, plan.is_analytics
    )
    return RoundConfig(task, dataclasses.replace(settings, phase=plan.phase)), files, plan


def import_savepoint(run: Run, savepoint: bytes) -> RoundInputs:
    """Makes the open round start from this savepoint. Uploads that it already has are excluded."""
    return commits.import_inputs(run, _prepare(load_plan(run), savepoint, "The imported state"))


def refuse_secure_sums(plan: Plan, remedy: str) -> None:
    """Raises a PlanError if the plan has a secure sum. `remedy` says how to allow it."""
    for each in plan.aggregation.accumulators:
        if each.secure:
            raise PlanError(
                f"{plan.name} promises its clients a secure sum of {each.source.name}, but "
                "fedbeam would see each input in the clear. If the clients allow that, as "
                f"simulated ones do, {remedy}."
            )


def _prepare(plan: Plan, savepoint: bytes, name: str) -> dict[str, Buffer]:
    from fedbeam.engine.plans.check import check_savepoint

    return state_files(plan.prepare(check_savepoint(plan, savepoint, name), Seed.draw()))


def _refuse(given: Mapping[str, Any], names: Sequence[str], what: str) -> None:
    for name in names:
        if name in given:
            raise UsageError(f"--{name.replace('_', '-')} does not go with {what}. Leave it out.")
