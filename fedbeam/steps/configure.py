"""Changes a run's settings, plan or state, from the next round that begins.

A change is a numbered file. A round reads the latest one as it begins, and its commit records it.
A round that had already begun may commit without the change, which leaves the state that the change
prepared out of date. Whoever opens the next round then applies the change again, in `settle`.
"""

import dataclasses
import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedbeam.checkpoints import Tensors
from fedbeam.compression import Buffer
from fedbeam.engine.aggregators.masked import require_cohort_fits
from fedbeam.engine.plans import Plan, open_plan
from fedbeam.engine.plans.check import check_savepoint
from fedbeam.errors import UsageError
from fedbeam.formats.update import read_tensors
from fedbeam.privacy.accounting import Total
from fedbeam.privacy.seeds import Seed
from fedbeam.runs import changes, commits, paths, records
from fedbeam.runs.changes import PastChange
from fedbeam.runs.config import RoundConfig, Settings
from fedbeam.runs.records import Change, Files, StoredFile
from fedbeam.runs.run import Run
from fedbeam.steps import edit_state, settings, spending
from fedbeam.steps.init import check_runnable, plan_config
from fedbeam.steps.sources import Source, find_checkpoint, read_plan, read_source
from fedbeam.steps.tasks import (
    load_model,
    load_plan,
    make_optimizer,
    model_task,
    plan_task,
    state_files,
)
from fedbeam.storage import Location, StorageOptions
from fedbeam.text import shortened

_CAN_BE_OFF = ("outlier_factor", "clip", "noise_multiplier", "max_epsilon", "max_participations")
_SWITCHES = ("unweighted", "clear_secure_sums", "wrap_integers")
_CAN_BE_UNSET = (*_CAN_BE_OFF, *_SWITCHES, "shard_size", "max_upload_bytes")
_OF_OPTIMIZER = ("learning_rate", "momentum", "beta1", "beta2", "tau")
_NAMES = sorted(
    {*(field.name for field in dataclasses.fields(Settings)), *settings.FOR_MODELS}
    - {"onednn", "model"}
    | {"planned_rounds"}
)
_LONGEST_VALUE = 200


@dataclasses.dataclass(frozen=True)
class Configuration:
    """A run's settings, and the history of their changes."""

    config: RoundConfig
    settings: dict[str, Any]
    """Those in force, by the names of `init_run`'s arguments."""
    changes: list[PastChange]
    privacy: Total | None
    changed: bool = False
    """Whether this call made the last of the changes."""
    set_aside: int = 0
    """How many waiting uploads it took out, as they were trained on files that it replaced."""


@dataclasses.dataclass(frozen=True)
class _Draft:
    """A change, before any of it is stored."""

    config: RoundConfig
    state: dict[str, Buffer]
    """All the files that the round starts from; or none, if they stay as they are."""
    task: dict[str, Buffer]
    """The plan and the clients' plan, where they have changed."""
    plan: Plan | None = None


def configure(
    run: Location,
    *,
    plan: Source | None = None,
    checkpoint: Source | None = None,
    set: Mapping[str, Any] | None = None,
    yes: bool = False,
    storage_options: StorageOptions = None,
    **given: Any,
) -> Configuration:
    """Changes a run from the next round that begins. With nothing to change, it only reads.

    Args:
        run: The run's path or URL.
        plan: A plan to go on with, from the state that the run has.
        checkpoint: With an analytics plan, the file that holds its epsilon, bounds and other
            parameters, which replace the run's. By default it is the initial.ckpt beside the plan.
        set: New values for tensors of a plan's state, by name.
        yes: Allows a change that ends the run's privacy guarantee.
        storage_options: Arguments for the fsspec file system.
        given: Settings, as `init_run` takes them. 0 or False turns off one that can be off.
            `client_config` is merged into the run's, and a value of None there removes its key.

    Returns:
        The settings now in force, and their history.

    Raises:
        FedbeamError: A setting is wrong, or the plan does not fit the state. Nothing has changed.
    """
    for name in given.keys() - _NAMES:
        nearest = difflib.get_close_matches(name, _NAMES, 1, 0)[0]
        raise UsageError(f"A run has no setting {name} to change. The nearest is {nearest}.")
    opened, values = Run.open(run, storage_options), _plain_values(set or {})
    given = {name: value for name, value in given.items() if value is not None}
    if (values or plan is not None) and opened.config().settings.model:
        raise UsageError(
            f"{opened} trains a model, so --plan and --set do not go with it. Change its "
            "settings by their own flags, such as --learning-rate."
        )
    new_plan = None if plan is None else read_plan(plan, given.get("phase"), storage_options)
    parameters = _read_parameters(opened, new_plan, plan, checkpoint, storage_options)
    change, asked = None, values
    while given or values or plan is not None:
        round = commits.open_round(opened)
        config = settle(opened, round)
        if parameters:
            savepoint = _read_savepoint(opened, round, config)
            values = edit_state.differing_values(parameters, savepoint) | asked
        draft = _draft_request(opened, round, config, given, new_plan, values)
        if draft.config.is_masked:  # Or else the change would stop the run's server.
            require_cohort_fits(draft.config.settings.min_clients)
        draft, total = _account(opened, round, config, draft, given, yes)
        if not (notes := list(_describe(opened, round, config, draft, values))):
            change = None
            break
        change = _store(opened, round, config, draft, values, notes, total)
        if changes.try_write(opened, change):
            settle(opened, commits.open_round(opened))
            break
    config = opened.config()
    return Configuration(
        config,
        _in_force(config),
        changes.list_changes(opened),
        spending.read_total(opened),
        changed=change is not None,
        set_aside=changes.count_set_aside(opened, change) if change else 0,
    )


def settle(run: Run, round: int, again: bool = False) -> RoundConfig:
    """Returns the open round's config, after finishing whatever its last change left to do.

    Call it with `again` after publishing a commit, which may have overwritten the change's files.
    """
    config = run.config()
    while config.revision and not run.is_committed(round):
        change = run.change(config.revision)
        if change.round < round and changes.was_missed(run, change):
            changes.restore_uploads(run, change.round)
            changes.try_write(run, _make_again(run, round, change))
        elif change.renewed and change.round == round:
            changes.renew(run, change, again)
        else:
            break
        before, config, again = config, run.config(), True
        if config == before:
            break
    return config


def _make_again(run: Run, round: int, missed: Change) -> Change:
    """Returns a change that applies to this round the changes that the last round missed."""
    before = run.commit(round - 1).config
    values: dict[str, Any] = {}
    if before.settings.model:
        draft = _draft_model(run, round, before, missed.config.settings)
    else:
        plan = load_plan(run, missed.config)
        for revision in range(before.revision + 1, missed.config.revision + 1):
            values |= {k: v for k, v in run.change(revision).values.items() if k in plan.state}
        draft = _draft_plan(run, round, before, missed.config.settings, plan, values)
    before = dataclasses.replace(before, revision=missed.config.revision)
    return _store(run, round, before, draft, values, [], None)


def _read_parameters(
    run: Run,
    plan: Plan | None,
    source: Source | None,
    given: Source | None,
    options: StorageOptions,
) -> Tensors:
    """Returns the numbers of a new query, which are in its checkpoint and not in its plan."""
    if plan and plan.is_analytics != run.config().task.analytics:
        raise UsageError(
            f"{plan.name} cannot go on from {run}, as only one of the two is for analytics. "
            "Start a new run."
        )
    if not (plan and plan.is_analytics):
        if given is not None:
            raise UsageError("--checkpoint goes only with the --plan of a query. Use --set.")
        return {}
    if not plan.state or (given is None and plan.roles["prepare"][0].nodes):
        return {}  # A prepare graph has a state of its own, which goes on.
    assert source is not None
    if (found := find_checkpoint(source, given, options)) is None:
        raise UsageError(
            f"{plan.name} does not hold the query's numbers, such as epsilon and the bounds. "
            "Give the initial.ckpt that was compiled with it, as --checkpoint."
        )
    tensors = read_tensors(check_savepoint(plan, *read_source(found, "checkpoint", options)))
    return {name: tensors[name] for name in plan.state}


def _draft_request(
    run: Run,
    round: int,
    config: RoundConfig,
    given: Mapping[str, Any],
    plan: Plan | None,
    values: Mapping[str, Any],
) -> _Draft:
    is_model, spent = bool(config.settings.model), spending.read_ledger(run, run.commit(round - 1))
    if "learning_rate" in given and not is_model:
        raise UsageError(
            "--learning-rate does not go with a plan, which keeps any such rate in its state. "
            "Give --set NAME=VALUE: a wrong name gets a list of the nearest ones."
        )
    new = settings.make_settings(_merge(config, given), is_model, spent)
    if new.model:
        settings.check_names(load_model(run), new.model)
        return _draft_model(run, round, config, new)
    if plan is None:
        plan = load_plan(run, config)
        if "phase" in given:
            plan = open_plan(plan.data, given["phase"], plan.name)
    return _draft_plan(run, round, config, new, plan, values)


def _merge(config: RoundConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of an `init` that would have the run's settings, with these changed."""
    now = _in_force(config)
    if str(given.get("optimizer", "")).lower() not in ("", now.get("optimizer")):
        now = {name: value for name, value in now.items() if name not in _OF_OPTIMIZER}
    if str(given.get("aggregate")).lower() == "mean":
        now.pop("tolerate", None)
    if "planned_rounds" in given:
        now.pop("noise_multiplier", None)
    merged = now | dict(given)
    if isinstance(given.get("client_config"), Mapping) and config.settings.model:
        both = {**now["client_config"], **given["client_config"]}
        gone = [key for key, value in given["client_config"].items() if value is None]
        merged["client_config"] = {key: both[key] for key in both if key not in gone}
    return {
        name: value
        for name, value in merged.items()
        if not (name in _CAN_BE_UNSET and value in (None, 0, "off"))
    }


def _in_force(config: RoundConfig) -> dict[str, Any]:
    """Returns, by name, the settings that a config uses."""
    own, unused = config.settings.model, [] if config.task.noise else list(settings.FOR_NOISE)
    # Not `vars`, which lacks the settings that an older record leaves to their defaults.
    parts: list[Any] = [config.settings, own] if own else [config.settings]
    found = {f.name: getattr(part, f.name) for part in parts for f in dataclasses.fields(part)}
    if own:
        unused += [*settings.FOR_PLANS, *settings.unused_by(own.optimizer)]
        unused += ["tolerate"] if own.aggregate == "mean" else []
    return {name: value for name, value in found.items() if name in _NAMES and name not in unused}


def _draft_model(run: Run, round: int, config: RoundConfig, new: Settings) -> _Draft:
    """Returns the draft that takes a model's round from `config` to new settings."""
    old, own = config.settings.model, new.model
    assert old is not None and own is not None
    state: dict[str, Buffer] = {}
    task: dict[str, Buffer] = {}
    if not edit_state.has_same_moments(old, own):
        optimizer = make_optimizer(load_model(run), own)
        savepoint = edit_state.restart_optimizer(optimizer, _read_savepoint(run, round, config))
        state = state_files(optimizer.prepare(savepoint, Seed.draw()))
    if json.dumps(old.client_config) != json.dumps(own.client_config):  # Here 1 is not 1.0 or True.
        for_clients = dataclasses.replace(run.client_config(), config=own.client_config)
        task[paths.CLIENT_PLAN] = records.dump(for_clients)
    info = dataclasses.replace(config.task, noise=bool(own.noise_multiplier))
    return _Draft(RoundConfig(info, new), state, task)


def _draft_plan(
    run: Run, round: int, config: RoundConfig, new: Settings, plan: Plan, values: Mapping[str, Any]
) -> _Draft:
    """Returns the draft that takes a plan's round from `config` to this plan and these values."""
    new = dataclasses.replace(new, phase=plan.phase)
    was = (config.task.sha256, config.settings.phase, config.settings.clear_secure_sums)
    is_same = was == (records.sha256(plan.data), plan.phase, new.clear_secure_sums)
    if is_same and not values:
        return _Draft(RoundConfig(config.task, new), {}, {}, plan)
    report = check_runnable(plan, new)
    savepoint = edit_state.edit_savepoint(plan, _read_savepoint(run, round, config), values)
    state = state_files(plan.prepare(savepoint, Seed.draw()))
    task = {} if is_same else {paths.PLAN: plan.data, paths.CLIENT_PLAN: plan.client_plan}
    return _Draft(plan_config(plan, report, new, state), state, dict(task), plan)


def _read_savepoint(run: Run, round: int, config: RoundConfig) -> bytes:
    """Returns the savepoint that a round starts from."""
    return run.read(run.inputs(round, config).files[paths.SAVEPOINT])


def _account(
    run: Run, round: int, before: RoundConfig, draft: _Draft, given: Mapping[str, Any], yes: bool
) -> tuple[_Draft, Total | None]:
    """Returns the draft and the run's privacy total under it.

    A draft that ends the guarantee needs `yes`, and is returned without its budget.
    """
    config, total, head = draft.config, None, run.commit(round - 1)
    asked = {name: value for name, value in given.items() if value not in (0, "off")}
    settings.check_privacy(config, asked)
    if config.task.noise:
        own = config.settings
        task = plan_task(draft.plan, own) if draft.plan else model_task(load_model(run), own)
        stored = spending.reader(run, run.inputs(round, before).files)
        event = spending.next_event(task, draft.state) if draft.state else task.event(stored)
        total = spending.total_of(spending.read_ledger(run, head), event, config)
        if "max_epsilon" in asked:
            spending.require_usable_budget(total, str(run), is_new=False)
        if not total.no_bound:
            return draft, total
    earlier = spending.read_total(run, head)
    if earlier and not yes and (total is None or not earlier.no_bound):
        raise UsageError(
            f"This change ends the privacy guarantee of {run}, as "
            f"{total.no_bound if total else 'it turns the noise off'}. After one such round, no "
            "epsilon holds for the run or its forks. To go on all the same, add --yes."
        )
    lifted = dataclasses.replace(config.settings, max_epsilon=None)
    lifted = lifted if total else dataclasses.replace(lifted, max_participations=None)
    draft = dataclasses.replace(draft, config=dataclasses.replace(config, settings=lifted))
    return draft, total and dataclasses.replace(total, max_epsilon=None, rounds_left=None)


def _describe(
    run: Run, round: int, before: RoundConfig, draft: _Draft, values: Mapping[str, Any]
) -> Iterator[str]:
    """Yields a few words for each thing that a draft changes."""
    if before.task.sha256 != draft.config.task.sha256:
        yield f"plan {before.task.sha256[:12]} -> {draft.config.task.sha256[:12]}"
    old, new = _in_force(before), _in_force(draft.config)
    for name in {**new, **old}:
        if json.dumps(old.get(name)) != json.dumps(new.get(name)):
            was, now = (spell(name, each.get(name, False)) for each in (old, new))
            yield f"{settings.flag(name)} {was} -> {now}"
    savepoint = run.inputs(round, before).files[paths.SAVEPOINT]
    if values and records.sha256(draft.state[paths.SAVEPOINT]) != savepoint.sha256:
        yield from (f"{name} = {spell(name, value)}" for name, value in values.items())


def spell(name: str, value: Any) -> str:
    """Returns a setting's value, in short."""
    if value is None and name not in _CAN_BE_OFF:
        return "default"
    if value is None or isinstance(value, bool):
        return "on" if value else "off"
    text = f"{value:.12g}" if isinstance(value, float) else json.dumps(value).strip('"')
    return shortened(text, _LONGEST_VALUE)


def _store(
    run: Run,
    round: int,
    before: RoundConfig,
    draft: _Draft,
    values: Mapping[str, Any],
    notes: list[str],
    total: Total | None,
) -> Change:
    """Writes a draft's files, and returns the change that puts them to use once it is written."""
    revision, own_id = before.revision + 1, records.new_id()
    last = run.change(before.revision) if before.revision else None
    earlier_inputs, edited, renewed = {}, 0, 0
    if last and last.round == round:
        earlier_inputs, edited, renewed = last.inputs, last.edited, last.renewed
    inputs, files = run.inputs(round, before).files, {}

    def keep(path: str, data: Buffer) -> StoredFile:
        files[path] = data
        return StoredFile.of(path, data)

    task: Files = dict(last.task) if last else {}
    task |= {name: keep(paths.changed_task(records.sha256(d)), d) for name, d in draft.task.items()}
    state = {
        name: inputs[name]
        if name in inputs and inputs[name].sha256 == records.sha256(data)
        else keep(paths.imported(round, own_id, name), data)
        for name, data in draft.state.items()
    }
    run.folder.write_all(files)
    affects_clients = bool(draft.task) or any(
        state and paths.is_for_clients(name) and state.get(name) != inputs.get(name)
        for name in {*state, *inputs}
    )
    config = dataclasses.replace(draft.config, revision=revision)
    return Change(
        config=config,
        round=round,
        made_at=records.now(),
        notes=notes,
        features=config.features,
        values=dict(values),
        task=task,
        inputs=state or earlier_inputs,
        edited=revision if state or affects_clients else edited,
        renewed=revision if affects_clients else renewed,
        total=total,
    )


def _plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns values for `--set` as a change can store them."""
    if not isinstance(values, Mapping):
        raise UsageError("set takes a mapping of tensors' names to their new values.")
    return {
        str(name): value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for name, value in values.items()
    }
