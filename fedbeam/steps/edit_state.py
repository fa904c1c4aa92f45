"""Carries a run's state over to another plan or optimizer, and sets its tensors by name."""

import contextlib
import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.checkpoints.tensors import require_specs, specs_of
from fedbeam.compression import Buffer
from fedbeam.engine.models.optimizer import Optimizer
from fedbeam.engine.plans import Plan
from fedbeam.errors import CheckpointError, UsageError
from fedbeam.formats import safetensors
from fedbeam.formats.update import read_tensors
from fedbeam.runs.config import ModelSettings

_NAMED = 10
_NEAREST = 3


def edit_savepoint(plan: Plan, savepoint: bytes, values: Mapping[str, Any]) -> bytes:
    """Returns a savepoint for this plan, with these values set.

    Raises:
        UsageError: The plan has no such tensor, or a value does not suit its tensor.
        CheckpointError: The state does not fit the plan.
    """
    if not (plan.state or values):
        return savepoint
    tensors = dict(read_tensors(savepoint)) if savepoint else {}
    for name, value in values.items():
        if plan.keeps_seed_in_state and "query_state" in name:
            raise UsageError(
                f"Cannot set {name}: the plan's noise is drawn rounds ahead, and depends on it. "
                "Start a new run with other noise."
            )
        tensors[name] = _to_tensor(_find(plan.state, name), value)
    _require_fit(plan, tensors)
    return checkpoints.encode({n: tensors[n] for n in plan.state}) if values else savepoint


def differing_values(tensors: Tensors, savepoint: bytes) -> dict[str, Any]:
    """Returns the values to set, so that a savepoint has these tensors."""
    old = read_tensors(savepoint) if savepoint else {}
    as_text = np.vectorize(lambda each: each.decode(errors="surrogateescape"), [object])
    return {
        name: (as_text(new) if new.dtype.hasobject else new).tolist()
        for name, new in tensors.items()
        if not (name in old and old[name].dtype == new.dtype and np.array_equal(old[name], new))
    }


def has_same_moments(old: ModelSettings, new: ModelSettings) -> bool:
    """Whether one optimizer can go on from the other's savepoint."""
    return len({(s.optimizer, bool(s.momentum), s.buffers) for s in (old, new)}) == 1


def restart_optimizer(optimizer: Optimizer, savepoint: Buffer) -> Buffer:
    """Returns a savepoint with the same weights, and this optimizer's moments at zero."""
    state = safetensors.decode(savepoint).tensors()
    weights = (key for key in state if not key.startswith(("m/", "v/")))
    return optimizer.start({key.partition("/")[2]: state[key] for key in weights})


def _find(state: Mapping[str, TensorSpec], name: str) -> TensorSpec:
    if name in state:
        return state[name]
    wanted = name.lower().replace("-", "_").replace(".", "/")

    def likeness(other: str) -> float:
        tail = "/".join(other.split("/")[-1 - wanted.count("/") :])
        return difflib.SequenceMatcher(None, wanted, tail.lower()).ratio()

    nearest = sorted(state, key=likeness, reverse=True)[:_NEAREST]
    hint = f"The nearest are {', '.join(nearest)}." if nearest else "It keeps no state."
    raise UsageError(f"Cannot set {name}: the plan's state has no such tensor. {hint}")


def _to_tensor(spec: TensorSpec, value: Any) -> np.ndarray:
    with contextlib.suppress(ValueError, TypeError, OverflowError), np.errstate(all="ignore"):
        given = np.array(value)
        if spec.dtype.kind == "O":
            tensor = np.vectorize(str.encode, [object])(np.array(value, object))
            suits = True
        else:
            tensor = given.astype(spec.dtype)
            is_exact = np.isfinite(tensor) if "float" in spec.dtype.name else tensor == given
            suits = given.dtype.kind in "biuf" and bool(np.all(is_exact))
        if suits and spec.admits(TensorSpec(spec.name, tensor.dtype, tensor.shape)):
            return tensor
    raise UsageError(
        f"Cannot set {spec.name} to {str(value)[:60]}: it is {spec.type}. Give a finite value of "
        "that type and shape, such as 0.1 or [1, 2]."
    )


def _require_fit(plan: Plan, tensors: Tensors) -> None:
    found, differences = specs_of(tensors), []
    for spec in plan.state.values():
        try:
            require_specs(found, [spec])
        except CheckpointError as error:
            differences.append(str(error))
    if differences:
        more = f"; and {len(differences) - _NAMED:,} more" if differences[_NAMED:] else ""
        raise CheckpointError(
            f"{plan.name} does not fit the run's state: {'; '.join(differences[:_NAMED])}{more}. "
            "Compile it for the same model and optimizer, or start a new run."
        )
