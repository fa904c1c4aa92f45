"""Starts a run, or gives its open round another state to start from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from fedbeam.compression import Buffer
from fedbeam.engine.aggregators.masked import find_masked, require_cohort_fits
from fedbeam.engine.models.noise import find_ties
from fedbeam.engine.plans import Plan
from fedbeam.engine.plans.check import PlanReport, check_plan, check_savepoint
from fedbeam.errors import UsageError
from fedbeam.formats.weights import Weights
from fedbeam.privacy.accounting import Ledger
from fedbeam.privacy.seeds import Seed
from fedbeam.runs import commits, paths, records
from fedbeam.runs.config import OUTLIER_FACTOR, RoundConfig, Settings, TaskInfo
from fedbeam.runs.history import RoundResult, round_result
from fedbeam.runs.records import ClientConfig, RoundInputs, Spending
from fedbeam.runs.run import Run, run_folder
from fedbeam.steps import spending
from fedbeam.steps.read_model import read_model
from fedbeam.steps.settings import check_names, check_privacy, make_settings
from fedbeam.steps.sources import Source, find_checkpoint, read_plan, read_source
from fedbeam.steps.tasks import (
    Task,
    library_versions,
    load_plan,
    make_optimizer,
    model_task,
    plan_task,
    state_files,
)
from fedbeam.storage import Location, StorageOptions

_Start = tuple[RoundConfig, dict[str, Buffer], Task]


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
    noise_multiplier: float | None = None,
    planned_rounds: int | None = None,
    tied: Sequence[str | Sequence[str]] | None = None,
    client_config: Mapping[str, Any] | None = None,
    shard_size: int | None = None,
    max_upload_bytes: int | None = None,
    outlier_factor: float | None = OUTLIER_FACTOR,
    delta: float | None = None,
    max_epsilon: float | None = None,
    max_participations: int | None = None,
    storage_options: StorageOptions = None,
) -> RoundResult:
    """Starts a run and publishes round 1's client files. Returns round 0, the initial state.

    Give either `model` or `plan`. A model is a path or URL, a mapping of names to arrays, or a list
    of arrays. A plan and its `checkpoint` are each a path, a URL or content, and the checkpoint is
    by default the initial.ckpt beside the plan. `fedbeam init --help` explains the other arguments.

    Raises:
        FedbeamError: The folder is taken, a setting is wrong, or the plan or model cannot be used.
    """
    given = {k: v for k, v in dict(locals()).items() if v is not None and v is not False}
    if (plan is None) == (model is None):
        raise UsageError("A run trains a model or runs a plan. Give one of --model and --plan.")
    settings = make_settings(given | {"min_clients": min_clients}, plan is None, Ledger())
    folder = run_folder(run, storage_options)
    folder.exists(paths.RUN)  # A wrong bucket should show before a large model is read.
    if plan is None:
        config, files, task = _start_model(model, settings, tied is None, storage_options)
    else:
        opened = read_plan(plan, phase, storage_options)
        if opened.state:
            checkpoint = find_checkpoint(plan, checkpoint, storage_options)
        config, files, task = _start_plan(opened, checkpoint, settings, storage_options)
    check_privacy(config, given)
    if config.is_masked:
        require_cohort_fits(config.settings.min_clients)
    spent = None
    if config.task.noise:
        spent = Spending(spending.total_of(Ledger(), spending.next_event(task, files), config))
        spending.require_usable_budget(spent.total, "The run", is_new=True)
    versions = library_versions(task.server_step)
    created = commits.create_run(folder, config, files, versions, spent=spent)
    return round_result(created, created.commit(0))


def _start_model(
    source: Any, settings: Settings, finds_ties: bool, options: StorageOptions
) -> _Start:
    model, tensors = read_model(source, options)
    own = settings.model
    assert own is not None
    if finds_ties:
        own = dataclasses.replace(own, tied=find_ties(model, tensors))
    check_names(model, own)
    optimizer, description = make_optimizer(model, own), records.dump(model)
    savepoint = optimizer.start(tensors)
    del tensors
    files = state_files(optimizer.prepare(savepoint, Seed.draw()))
    for_clients = ClientConfig(records.new_id(), own.client_config, model.structure)
    files |= {paths.PLAN: description, paths.CLIENT_PLAN: records.dump(for_clients)}
    noise, settings = bool(own.noise_multiplier), dataclasses.replace(settings, model=own)
    info = TaskInfo(records.sha256(description), "fast", len(model.tensors), model.size, noise)
    return RoundConfig(info, settings), files, model_task(model, settings)


def _start_plan(
    plan: Plan, checkpoint: Source | None, settings: Settings, options: StorageOptions
) -> _Start:
    report = check_runnable(plan, settings)
    if checkpoint is None and plan.state:
        raise UsageError(
            f"{plan.name} has server state, such as {next(iter(plan.state))}. "
            "Give its initial value with --checkpoint."
        )
    given = b"" if checkpoint is None else checkpoint
    files = _prepare(plan, *read_source(given, "checkpoint", options))
    files |= {paths.PLAN: plan.data, paths.CLIENT_PLAN: plan.client_plan}
    config = plan_config(plan, report, settings, files)
    return config, files, plan_task(plan, config.settings)


def check_runnable(plan: Plan, settings: Settings) -> PlanReport:
    """Returns a description of a plan that can run under these settings, or raises PlanError."""
    report = check_plan(plan)
    if not settings.clear_secure_sums:
        find_masked(plan.aggregation)
    return report


def plan_config(
    plan: Plan, report: PlanReport, settings: Settings, state: Mapping[str, Buffer]
) -> RoundConfig:
    """Returns the config of a plan's rounds from this state on."""
    tensors, size = len(report.update_tensors), report.update_bytes
    noise, secure = plan.adds_noise(state.get(paths.INTERMEDIATE, b"")), bool(report.secure_sums)
    task = TaskInfo(
        records.sha256(plan.data), report.path, tensors, size, noise, secure, plan.is_analytics
    )
    return RoundConfig(task, dataclasses.replace(settings, phase=plan.phase))


def import_savepoint(run: Run, savepoint: bytes) -> RoundInputs:
    """Makes the open round start from this savepoint. Uploads that it already has are excluded."""
    return commits.import_inputs(run, _prepare(load_plan(run), savepoint, "The imported state"))


def _prepare(plan: Plan, savepoint: bytes, name: str) -> dict[str, Buffer]:
    return state_files(plan.prepare(check_savepoint(plan, savepoint, name), Seed.draw()))
