"""Checks the settings that `init` and `configure` are given, and fills in their defaults."""

import dataclasses
import fnmatch
import json
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedbeam.engine.aggregators.robust import MAX_KRUM_CLIENTS
from fedbeam.engine.models.model import Model
from fedbeam.errors import UsageError
from fedbeam.privacy.accounting import DELTA, MOST_ROUNDS, Ledger, pick_noise_multiplier
from fedbeam.runs.config import (
    AGGREGATES,
    BUFFERS,
    OPTIMIZERS,
    ModelSettings,
    RoundConfig,
    Settings,
)

FOR_MODELS = [field.name for field in dataclasses.fields(ModelSettings)]
FOR_PLANS = ["checkpoint", "phase", "clear_secure_sums", "wrap_integers"]
FOR_NOISE = ["delta", "max_epsilon", "max_participations"]

_ABOVE_ZERO = (lambda x: 0 < x < math.inf, "a number above 0")
_SHARE = (lambda x: 0 <= x < 1, "a number from 0 to below 1")
_COUNT = (lambda x: x > 0 and isinstance(x, numbers.Integral), "a whole number of at least 1")
_ROUNDS = (lambda x: _COUNT[0](x) and x <= MOST_ROUNDS, "a whole number from 1 to a million")
_RANGES = {
    **dict.fromkeys(["min_clients", "shard_size", "max_upload_bytes"], _COUNT),
    **dict.fromkeys(["max_participations", "planned_rounds"], _ROUNDS),
    **dict.fromkeys(["learning_rate", "tau", "clip"], _ABOVE_ZERO),
    **dict.fromkeys(["noise_multiplier", "max_epsilon"], _ABOVE_ZERO),
    **dict.fromkeys(["momentum", "beta1", "beta2"], _SHARE),
    "delta": (lambda x: 1e-100 <= x < 1, "a number above 0 and below 1, such as 1e-6"),
    "tolerate": (lambda x: 0 <= x < 0.5, "a share from 0 to below 0.5, such as 0.2"),
    "outlier_factor": (lambda x: x == 0 or 1 < x < math.inf, "a number above 1, or 0 for none"),
}
_UNUSED_BY = {"sgd": ("beta1", "beta2", "tau"), "adagrad": ("momentum", "beta2")}
_MAX_CLIENT_CONFIG_BYTES = 1 << 16


def _check_numbers(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments with each number as a plain one, or raises UsageError."""
    checked = dict(given)
    for name, allowed in _RANGES.items():
        if name in given:
            value = given[name]
            if not (isinstance(value, numbers.Real) and allowed[0](value)):
                raise UsageError(f"{name} is {value!r}. Give {allowed[1]}.")
            checked[name] = int(given[name]) if allowed in (_COUNT, _ROUNDS) else float(value)
    return checked


def make_settings(given: Mapping[str, Any], is_model: bool, spent: Ledger) -> Settings:
    """Returns the settings for the arguments that were given. `spent` has the run's past rounds."""
    given = _check_numbers(given)
    if is_model:
        refuse(given, FOR_PLANS, "a model run")
    else:
        refuse(given, [*FOR_MODELS, "planned_rounds"], "a plan, which fixes its own arithmetic")
    if "planned_rounds" in given:
        given["noise_multiplier"] = _planned_multiplier(given, spent)
    own = _model_settings({n: given[n] for n in FOR_MODELS if n in given}) if is_model else None
    if own and own.aggregate == "krum" and given["min_clients"] > MAX_KRUM_CLIENTS:
        raise UsageError(
            f"Krum takes at most {MAX_KRUM_CLIENTS:,} uploads in a round. Lower --min-clients, "
            "or use the median or the trimmed mean."
        )
    return Settings(
        given["min_clients"],
        clear_secure_sums=bool(given.get("clear_secure_sums")),
        wrap_integers=bool(given.get("wrap_integers")),
        shard_size=given.get("shard_size"),
        max_upload_bytes=given.get("max_upload_bytes"),
        outlier_factor=given.get("outlier_factor") or None,
        model=own,
        **{name: given[name] for name in FOR_NOISE if name in given},
    )


def check_privacy(config: RoundConfig, given: Mapping[str, Any]) -> None:
    """Raises UsageError if a privacy option was given to a run that cannot use it."""
    if not config.task.noise and (names := [name for name in FOR_NOISE if name in given]):
        remedy = "Give --noise-multiplier and --clip" if config.settings.model else "Use a DP plan"
        raise UsageError(
            f"{flag(names[0])} is for a run with noise. With no noise, no bound on epsilon holds. "
            f"{remedy}, or leave it out."
        )
    if config.is_masked and config.settings.max_participations:
        raise UsageError(
            "--max-participations needs clients with stable names, and under secure aggregation a "
            "round sees only cohorts. Leave it out."
        )


def check_names(model: Model, settings: ModelSettings) -> None:
    """Raises UsageError if a setting names tensors that the model does not have."""
    for pattern in () if settings.buffers == BUFFERS else settings.buffers:
        if not fnmatch.filter(model.tensors, pattern):
            raise UsageError(
                f"--buffers {pattern} matches none of the model's tensors, such as "
                f"{next(iter(model.tensors))}. Write a pattern such as '*running_mean'."
            )
    names = [name for group in settings.tied for name in group]
    for group in settings.tied:
        kinds = {model.tensors.get(name) if names.count(name) == 1 else None for name in group}
        if len(group) < 2 or len(kinds) > 1 or None in kinds:
            raise UsageError(
                f"--tied {','.join(group)} is no group of tied tensors. Name two or more of the "
                "model's tensors, of one dtype and shape, with commas between, and each only once."
            )


def unused_by(optimizer: str) -> Sequence[str]:
    return _UNUSED_BY.get(optimizer, ["momentum"])


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def refuse(given: Mapping[str, Any], names: Sequence[str], what: str) -> None:
    for name in names:
        if name in given:
            raise UsageError(f"{flag(name)} does not go with {what}. Leave it out.")


def _planned_multiplier(given: Mapping[str, Any], spent: Ledger) -> float:
    refuse(given, ["noise_multiplier"], "--planned-rounds, which picks the multiplier")
    if "max_epsilon" not in given:
        raise UsageError("--planned-rounds shares a budget among rounds. Give --max-epsilon too.")
    budget = (given["max_epsilon"], given.get("delta", DELTA), given.get("max_participations"))
    multiplier = pick_noise_multiplier(spent, given["planned_rounds"], *budget)
    if spent.no_bound:
        raise UsageError(
            f"The run has no known epsilon, as {spent.no_bound}. So --max-epsilon cannot be kept. "
            "Start a new run with noise from its first round."
        )
    if multiplier is None:
        raise UsageError(
            f"The run has already spent --max-epsilon {budget[0]:g}, which counts all its rounds "
            "so far. Give a higher budget."
        )
    return multiplier


def _model_settings(given: dict[str, Any]) -> ModelSettings:
    """Returns the settings that were given, with the defaults of their optimizer."""
    optimizer = str(given.pop("optimizer", "sgd")).lower()
    if optimizer not in OPTIMIZERS:
        raise UsageError(f"There is no optimizer {optimizer}. Give one of {', '.join(OPTIMIZERS)}.")
    refuse(given, unused_by(optimizer), f"the optimizer {optimizer}")
    rule = given["aggregate"] = str(given.get("aggregate", "mean")).lower().replace("_", "-")
    if rule not in AGGREGATES:
        raise UsageError(f"There is no aggregate {rule}. Give one of {', '.join(AGGREGATES)}.")
    if rule == "mean":
        refuse(given, ["tolerate"], "the mean, which tolerates no liar")
    if "noise_multiplier" in given and rule != "mean":
        raise UsageError(
            f"--noise-multiplier does not go with --aggregate {rule}: the noise is calibrated for "
            "a sum, and one client can move any other aggregate further. Use the mean."
        )
    if "noise_multiplier" in given and "clip" not in given:
        raise UsageError(
            "--noise-multiplier needs --clip, since noise hides only a delta of bounded length. "
            "Give about the L2 norm of a usual delta."
        )
    given.setdefault("learning_rate", 1.0 if optimizer == "sgd" else 0.01)
    given.setdefault("beta1", 0.0 if optimizer == "adagrad" else 0.9)
    given["buffers"] = tuple(map(str, _listed("buffers", given.get("buffers", BUFFERS))))
    given["tied"] = tuple(
        tuple(name.strip() for name in group.split(","))
        if isinstance(group, str)
        else tuple(str(name).strip() for name in _listed("tied", group))
        for group in _listed("tied", given.get("tied", ()))
    )
    given["unweighted"] = bool(given.get("unweighted"))
    given["client_config"] = _plain_config(given.get("client_config", {}))
    return ModelSettings(optimizer, **given)


def _listed(name: str, value: Any) -> Iterable[Any]:
    if not isinstance(value, Iterable):
        raise UsageError(f"{name} is {value!r}. Give a list of tensors' names, or [] for none.")
    return [value] if isinstance(value, str) else value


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
