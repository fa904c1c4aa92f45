"""Takes a run's model out: as arrays, into Keras, or into a file."""

import dataclasses
import io
from collections.abc import Iterable
from typing import Any

import numpy as np
import safetensors.numpy

from fedbeam import checkpoints
from fedbeam.checkpoints.tensors import model_weights
from fedbeam.errors import CheckpointError, RunError, UsageError
from fedbeam.reporting.inspection import decode_file
from fedbeam.runs.history import read_savepoint, select_savepoints
from fedbeam.runs.run import Run
from fedbeam.steps.tasks import load_plan
from fedbeam.storage import Location, StorageOptions, read_file


@dataclasses.dataclass(frozen=True)
class Exported:
    """What `export` wrote."""

    file: str
    round: int
    tensors: dict[str, str]
    """In the model's order: each name in the file, and the tensor's name in the savepoint."""


def load_savepoint(
    run: Location, round: int | None = None, *, storage_options: StorageOptions = None
) -> dict[str, np.ndarray]:
    """Returns every tensor of a round's savepoint, by name.

    Args:
        run: The run's folder, or a .ckpt file, as a path or URL.
        round: The round whose savepoint to read, by default the last.
        storage_options: Arguments for the run's fsspec file system.

    Raises:
        RunError: The run has no such round, or its savepoint has expired.
        CheckpointError: The file is no checkpoint.
    """
    if round is None and str(run).endswith((".ckpt", ".ckpt.gz")):
        tensors = decode_file(read_file(run, storage_options), str(run))
    else:
        tensors = _read(Run.open(run, storage_options), round)[1]
    return {name: tensor.copy() for name, tensor in tensors.items()}


def load_weights(
    run: Location, round: int | None = None, *, storage_options: StorageOptions = None
) -> list[np.ndarray]:
    """Returns the model's trainable weights in its own order, then its other weights.

    Args:
        run: The run's folder, as a path or URL.
        round: The round whose savepoint to read, by default the last.
        storage_options: Arguments for the run's fsspec file system.

    Raises:
        RunError: The run has no such round, its savepoint has expired, or it has no model.
    """
    return list(_read_model(Run.open(run, storage_options), round)[1].values())


def load_into_keras(
    model: Any, run: Location, round: int | None = None, *, storage_options: StorageOptions = None
) -> Any:
    """Sets the weights of a built Keras model, and returns the model.

    Unlike `model.set_weights`, this works where trainable and other weights alternate. The other
    arguments, and their errors, are those of `load_weights`.

    Raises:
        UsageError: `model` is no built Keras model.
        CheckpointError: The weights do not fit the model, which is then left as it was.
    """
    weights = _read_model(Run.open(run, storage_options), round)[1]
    remedy = "Build the model as it was for training."
    try:
        variables = [*model.trainable_weights, *model.non_trainable_weights]
    except (AttributeError, ValueError):
        raise UsageError(f"The {type(model).__name__} is no built Keras model. {remedy}") from None
    for (name, weight), variable in zip(weights.items(), variables, strict=False):
        shape = tuple(variable.shape)
        if weight.shape != shape:
            raise CheckpointError(
                f"{name} of {run} has the shape {weight.shape}, but the Keras model's "
                f"{variable.name} has {shape}. {remedy}"
            )
    stored = (len(weights), sum("/non_trainable" in name for name in weights))
    wanted = (len(variables), len(model.non_trainable_weights))
    if stored[0] != wanted[0] or (model_weights(weights) and stored != wanted):
        raise CheckpointError(
            f"The model of {run} has {stored[0]} weights, {stored[1]} of them not trainable, but "
            f"the Keras model has {wanted[0]} and {wanted[1]}. {remedy}"
        )
    for weight, variable in zip(weights.values(), variables, strict=True):
        variable.assign(weight)
    return model


def export(
    run: Location,
    out: Location,
    round: int | None = None,
    *,
    storage_options: StorageOptions = None,
) -> Exported:
    """Writes a round's weights to `out`, and returns the file, the round and the tensors' names.

    The names sort in the model's order. The other arguments, and their errors, are those of
    `load_weights`.

    Raises:
        UsageError: `out` ends in neither .safetensors nor .npz, or cannot hold these weights.
        RunError: The file would give away a noise seed.
    """
    encode = {"safetensors": _safetensors, "npz": _npz}.get(str(out).lower().rpartition(".")[2])
    if encode is None:
        raise UsageError(f"Cannot tell the format of {out}. End it with .safetensors or .npz.")
    opened = Run.open(run, storage_options)
    number, weights = _read_model(opened, round)
    if not model_weights(weights):
        _refuse_noise_seed(opened)
    digits = max(len(str(len(weights))), 3)
    names = {f"{at:0{digits}d}_{_label(name)}": name for at, name in enumerate(weights)}
    target = opened.open_beside(out)
    target.write("", encode({key: weights[name] for key, name in names.items()}))
    return Exported(str(target), number, names)


def _refuse_noise_seed(run: Run) -> None:
    if load_plan(run).noise.in_state:
        raise RunError(
            f"The plan of {run} marks no model_weights, and its state holds a noise seed that "
            "would undo the noise. Pick the model's tensors from fedbeam.load_savepoint."
        )


def _read(run: Run, round: int | None) -> tuple[int, dict[str, np.ndarray]]:
    (number,) = select_savepoints(run, round)
    savepoint = read_savepoint(run, number)
    return number, checkpoints.decode(savepoint) if savepoint else {}


def _read_model(run: Run, round: int | None) -> tuple[int, dict[str, np.ndarray]]:
    """Returns the round and its model, or all its state's numbers if the plan marks no model."""
    number, tensors = _read(run, round)
    state = [name for name in load_plan(run).state if name in tensors]
    names = model_weights(state) or [name for name in state if tensors[name].dtype.kind != "O"]
    if not names:
        raise RunError(
            f"The plan of {run} keeps no numbers in its state, so there is no model to take. "
            "For its results, see `fedbeam status --csv`."
        )
    return number, {name: tensors[name].copy() for name in _in_model_order(names)}


def _in_model_order(names: Iterable[str]) -> list[str]:
    """Returns the names with positions in numeric order, and named fields in the plan's."""
    seen: dict[tuple[str, ...], int] = {}

    def place(name: str) -> list[tuple[bool, int]]:
        parts = tuple(name.split("/"))
        return [
            (
                part == "non_trainable",
                int(part) if part.isdecimal() else seen.setdefault(parts[: depth + 1], len(seen)),
            )
            for depth, part in enumerate(parts)
        ]

    return sorted(names, key=place)


def _label(name: str) -> str:
    return name.rpartition("model_weights/")[2].removeprefix("server/").replace("/", "_")


def _safetensors(weights: dict[str, np.ndarray]) -> bytes:
    if names := [name for name, weight in weights.items() if weight.dtype.kind == "c"]:
        raise UsageError(f"The weight {names[0]} is complex. Export this model as .npz.")
    return safetensors.numpy.save(weights)


def _npz(weights: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    np.savez(file, **weights)
    return file.getvalue()
